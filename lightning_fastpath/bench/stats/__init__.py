"""Statistics on run records. They need no torch."""
