"""Defines a run's events and records them in the run's files. Nothing here imports torch."""
