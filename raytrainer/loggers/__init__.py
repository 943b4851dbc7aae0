"""Copies a run's files to experiment trackers: MLflow and TensorBoard."""
