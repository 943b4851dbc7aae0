"""Save a loader's position within an epoch, and bring the loader back to it."""
