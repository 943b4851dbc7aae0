"""Helpers that know nothing of training: validation, devices, seeds and nested values."""
