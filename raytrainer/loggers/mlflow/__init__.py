"""The MLflow logger."""
