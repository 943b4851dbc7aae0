"""Splits layers over tensor peers, on plain tensors."""
