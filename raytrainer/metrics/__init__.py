"""Accumulates metrics on each rank, and merges them into the values for a whole split."""
