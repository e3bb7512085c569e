"""Plain data and small tools that every layer uses."""
