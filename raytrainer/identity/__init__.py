"""A job's identity: what a run, a sweep or a folder of predictions must share to be continued."""
