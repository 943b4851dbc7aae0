"""Builds the user's model, loads its weights and tracks which parameters are trained."""
