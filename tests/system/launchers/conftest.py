"""Scripts here start their Ray and its workers as a user's do, without the fork server.

That keeps the real start covered, and these tests look at the scripts' process trees.
"""

import pytest


@pytest.fixture(autouse=True)
def _start_cold(cold_start):
    pass
