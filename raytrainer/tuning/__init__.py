"""Hyperparameter sweeps on Ray Tune, where each trial is the driver of a whole run."""
