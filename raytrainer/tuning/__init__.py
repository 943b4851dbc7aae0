"""Sweeps: each of Ray Tune's trials is the driver of a whole run."""
