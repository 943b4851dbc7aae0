"""The checkpoint format, its background writer and its retention."""
