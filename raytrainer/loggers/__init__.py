"""Copies of the run's record in other tools."""
