"""Running regions the fast way, and stepping down where that is not possible."""
