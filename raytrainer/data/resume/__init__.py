"""Saves a loader's position within an epoch, and returns the loader to that position on resume."""
