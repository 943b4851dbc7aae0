"""Synchronized BatchNorm, which normalizes over the global batch."""
