"""Fully sharded data parallelism (FSDP) on plain tensors. Start at `model.py`."""
