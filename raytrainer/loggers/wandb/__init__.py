"""Copies a run to Weights & Biases."""
