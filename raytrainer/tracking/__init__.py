"""A run's events, and the files that record them. Nothing here imports torch."""
