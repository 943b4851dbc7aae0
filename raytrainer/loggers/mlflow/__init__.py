"""Logs runs and models to MLflow."""
