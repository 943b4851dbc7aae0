"""Phases under each strategy, against the plain loop and an uninterrupted run.

The representative cases are in tests/unit/train/test_phases.py.
"""

import pytest
import scenarios
from cases.gan import assert_gan_matches_plain_loop, assert_gan_survives_lost_worker


@scenarios.OTHER_SETUPS
def test_phases_match_the_plain_loop_and_resume(trainer, workers, strategy):
    assert_gan_matches_plain_loop(trainer, workers, strategy)


@pytest.mark.parametrize(("strategy", "rank"), [("fsdp", 1)])
def test_worker_lost_between_two_phases_changes_nothing(trainer, tmp_path, strategy, rank):
    assert_gan_survives_lost_worker(trainer, tmp_path, strategy, rank)
