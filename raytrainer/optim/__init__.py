"""Builds, saves and restores optimizers, learning rate schedulers and the weights' EMA."""
