"""Access to a run's folder on any filesystem: atomic writes, file names and the lock.

`checkpoint/` and `tracking/` decide what the files contain.
"""
