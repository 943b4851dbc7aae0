"""Checkpoints and in-memory replicas of the training state: writing, reading and pruning.

`state` defines what is saved, `serialization` turns it into bytes, and `storage` reaches the files.
Start at `manager.py`.
"""
