"""Access to a run's folder on any filesystem: atomic writes, file names and locking.

The lock keeps two drivers from training the same run. `checkpoint/` and `tracking/` decide what the
files contain.
"""
