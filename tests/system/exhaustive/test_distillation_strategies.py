"""Frozen modules, the EMA and validation sets under each strategy, against the plain loop.

The representative cases are in tests/unit/train/test_frozen_ema_validation_sets.py.
"""

import scenarios
from cases.distillation import assert_distillation_matches_plain_loop


@scenarios.OTHER_SETUPS
def test_distillation_matches_the_plain_loop_and_resumes(trainer, workers, strategy):
    assert_distillation_matches_plain_loop(trainer, workers, strategy)
