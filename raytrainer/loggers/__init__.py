"""The exporters that copy a run's files to MLflow, TensorBoard, Weights & Biases and a CSV file.

`tracking/` writes those files. They are the source of truth, and the loggers hold copies.
"""
