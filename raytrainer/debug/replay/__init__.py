"""`Trainer.replay`: recompute any step of a stored run in the caller's process."""
