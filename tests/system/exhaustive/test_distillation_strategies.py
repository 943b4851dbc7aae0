"""Frozen modules, the EMA and validation sets under each strategy, against the plain loop.

The representative cases are in tests/unit/train/test_frozen_ema_validation_sets.py.
"""

import helpers
import scenarios
from cases.distillation import (
    assert_distillation_matches_plain_loop,
    make_learner,
    trainer_settings,
    valid_step,
    validation_sets,
)

import raytrainer as rt


@scenarios.OTHER_SETUPS
def test_distillation_matches_the_plain_loop_and_resumes(trainer, workers, strategy):
    assert_distillation_matches_plain_loop(trainer, workers, strategy)


def test_worker_lost_in_second_validation_set_changes_nothing(trainer, tmp_path):
    dying = scenarios.dying(valid_step, tmp_path / "died", step=3, rank=0)

    def dying_in_second_set(model, batch):
        return (dying if rt.context().split == "c" else valid_step)(model, batch)

    runner = trainer(**trainer_settings(workers=3))
    runs = [
        runner.fit(make_learner(valid_step=v), helpers.loader(), validation_sets())
        for v in (dying_in_second_set, valid_step)
    ]
    scenarios.assert_same_run(*runs)
    assert (tmp_path / "died").exists()
