"""A run's folder: its files, its claim and its `run.json`."""
