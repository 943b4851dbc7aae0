"""Runs the training and evaluation loops on each worker. Read `loop.py`, then `step.py`."""
