"""Saves a loader's position within an epoch, and brings the loader back to it."""
