"""Wide parameter sweeps and searches, of which tests/unit runs representative cases.

As there, a trainer's workers are threads of this process.
"""

import pytest
from thread_fixtures import frozen_parameters, thread_workers, trainer  # noqa: F401

pytest.register_assert_rewrite("cases")
