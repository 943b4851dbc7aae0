"""Turns the user's data into each rank's microbatches, step by step, and resumes it exactly."""
