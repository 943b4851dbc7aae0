"""Fully sharded data parallelism. Read `model.py` first."""
