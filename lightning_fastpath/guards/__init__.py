"""Guards: checks that the Python state which a captured call depends on is unchanged."""
