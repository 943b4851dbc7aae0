"""The exporters that copy a run's files to experiment trackers: MLflow and TensorBoard.

`tracking/` writes those files. They are the source of truth, and the trackers hold copies.
"""
