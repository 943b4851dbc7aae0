"""A Ray of our own, for when none is running."""
