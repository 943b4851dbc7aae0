"""The algorithm. Read `loop.py` first, then `step.py`."""
