"""Runs a trainer's workers as threads, since each worker process would import transformers anew."""

from thread_fixtures import frozen_parameters, thread_workers, trainer  # noqa: F401
