"""Implements `chaos.py`: the training, its supervisor, the fault injectors and the comparison."""
