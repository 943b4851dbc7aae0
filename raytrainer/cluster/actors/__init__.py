"""Thin shells around a worker, the coordinator and the recorder."""
