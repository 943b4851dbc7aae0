"""The accumulation of metrics on each rank, and their merging into values for a whole split."""
