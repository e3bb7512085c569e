"""Run records as text and as HTML. They need no torch."""
