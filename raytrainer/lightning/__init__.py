"""Runs a `LightningModule` as a `Learner` and a `Callback`. Lightning stays an optional import."""
