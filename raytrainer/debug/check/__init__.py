"""`Trainer.check`, which tests that microbatching, more workers or a resume change no result."""
