"""The processes that run a job: the driver, each worker's life cycle, and the back ends.

The rules for when to stop, save or regroup are in `control/`, and the training step is in `train/`.
"""
