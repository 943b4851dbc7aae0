"""The exporters that copy a run's files to experiment trackers: MLflow and TensorBoard.

`tracking/` writes those files, which are the primary record.
"""
