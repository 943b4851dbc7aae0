"""Loads the user's data as each rank's microbatches, and resumes it at the exact batch."""
