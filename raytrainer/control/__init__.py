"""Decisions: when to stop, validate, save or regroup."""
