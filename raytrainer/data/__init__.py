"""Which samples go to which worker, in which step."""
