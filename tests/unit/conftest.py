"""Makes a trainer's workers threads of this process, so that no test here needs Ray."""

import pytest
from thread_fixtures import frozen_parameters, thread_workers, trainer  # noqa: F401

pytest.register_assert_rewrite("cases")
