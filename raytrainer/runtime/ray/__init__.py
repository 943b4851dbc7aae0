"""The Ray back end: actors, their placement, and recovery from lost workers."""
