"""Splits the sequences of transformers models over context peers."""
