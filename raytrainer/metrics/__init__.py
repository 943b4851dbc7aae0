"""The accumulation of metrics on each rank, and the merging of all ranks' results for a split."""
