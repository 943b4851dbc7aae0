"""`Trainer.check`: tries the promise on the user's own objects."""
