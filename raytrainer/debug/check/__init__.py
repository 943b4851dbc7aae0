"""`Trainer.check`: short runs that test whether the user's code trains exactly and resumes."""
