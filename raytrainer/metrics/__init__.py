"""Each worker's share of the metrics, and their merging."""
