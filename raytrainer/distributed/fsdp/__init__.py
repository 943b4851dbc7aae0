"""Fully sharded data parallelism (FSDP), built on torch's `fully_shard`. Start at `model.py`."""
