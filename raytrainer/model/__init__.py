"""Builds the user's model, loads its weights and tracks which parts of it are trained."""
