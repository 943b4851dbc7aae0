"""Run a job: the driver's session, each worker's life cycle, and the back ends."""
