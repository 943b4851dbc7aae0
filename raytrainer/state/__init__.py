"""Defines the training state that survives failures, and how it is saved and rolled back."""
