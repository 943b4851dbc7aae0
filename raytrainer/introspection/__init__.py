"""Inspect the user's Python objects for state, without running their code."""
