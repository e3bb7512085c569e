"""Builds a region's program from its rewrites and compiled blocks."""
