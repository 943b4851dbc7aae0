"""A run's events, and the recorder that writes them to the run's files.

`loggers/` copies those files to MLflow and TensorBoard. Nothing here imports torch.
"""
