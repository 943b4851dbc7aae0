"""Runs a trainer's workers as threads, since each worker process would import these libraries anew.

The examples and the pretrained ResNet do not use `trainer`, and run on real Ray workers.
"""

from thread_fixtures import frozen_parameters, thread_workers, trainer  # noqa: F401
