"""What one real call of a region reads, writes and returns."""
