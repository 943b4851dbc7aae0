"""Makes a trainer's workers threads of this process, so that no test here needs Ray."""

from thread_fixtures import frozen_parameters, thread_workers, trainer  # noqa: F401
