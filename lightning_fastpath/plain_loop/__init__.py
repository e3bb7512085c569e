"""A session behind a module's own calls, in a loop that tells it nothing."""
