"""Debugging tools: `Trainer.check`, `Trainer.replay` and `Trainer.find_lr`."""
