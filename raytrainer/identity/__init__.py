"""Describe a job by facts that a stored run, sweep or prediction must match to be continued.

The names and digests of facts are stored, as in `job.json`. Changing how one is computed would make
existing results look like those of another job.
"""
