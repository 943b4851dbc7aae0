"""A run's events, and the recorder that writes them to the run's files.

`loggers/` copies those files to trackers such as MLflow. Nothing here imports torch.
"""
