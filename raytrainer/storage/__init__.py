"""Reads and writes a run's folder on any filesystem: its files, its layout and its lock."""
