"""`Trainer.check`, which tests in short runs that the user's code trains exactly and resumes."""
