"""`Trainer.replay`, which recomputes any step of a stored run in the caller's process."""
