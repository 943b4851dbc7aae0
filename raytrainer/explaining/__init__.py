"""Answers about a run: what a step was, and which learning rate to use."""
