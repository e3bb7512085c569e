"""Timing and numerics."""
