"""A run's events, and the files that they leave. Nothing here imports torch."""
