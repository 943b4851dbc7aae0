"""Optimizers, learning rate schedulers and the moving average of the weights."""
