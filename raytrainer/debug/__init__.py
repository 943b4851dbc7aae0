"""Debugging tools that a user runs by hand: `Trainer.check`, `replay` and `find_lr`."""
