"""What the options name, which calls become regions, and which blocks inside them are compiled."""
