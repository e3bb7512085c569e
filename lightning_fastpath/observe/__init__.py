"""Learning what a step does from its real, eager calls."""
