"""Logged curves and media under each strategy, against the plain loop and an unbroken run.

The representative cases are in tests/unit/tracking/test_logging.py.
"""

import pytest
import scenarios
from cases.logged_values import (
    assert_lost_worker_leaves_no_gap,
    assert_values_and_media_are_stored_once,
)


@scenarios.OTHER_SETUPS
def test_each_step_has_its_values_and_each_image_is_stored_once(trainer, workers, strategy):
    assert_values_and_media_are_stored_once(trainer, workers, strategy)


@pytest.mark.parametrize("strategy", ["zero1"])
def test_lost_worker_leaves_no_gap_and_no_duplicate(trainer, tmp_path, strategy):
    assert_lost_worker_leaves_no_gap(trainer, tmp_path, strategy)
