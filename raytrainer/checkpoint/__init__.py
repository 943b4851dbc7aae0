"""Writes, reads and prunes checkpoints, and keeps in-memory replicas of the state."""
