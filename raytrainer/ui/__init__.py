"""The displays that show a run's progress in a terminal, a notebook or a log."""
