"""Dispatches each call of a region to a cache entry, and prepares and runs that entry."""
