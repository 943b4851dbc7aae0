"""Helpers that know nothing of training: argument checks, devices, seeds and nested values."""
