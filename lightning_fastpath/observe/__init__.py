"""Only for pickles of release 0.1.0, which name this package."""
