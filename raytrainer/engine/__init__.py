"""One worker: the epoch loop, the step and the gradient sums."""
