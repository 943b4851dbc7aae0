"""The training and evaluation loops. Read `loop.py` first, then `step.py`."""
