"""Phases under each strategy and in rare cases, against the plain loop and an uninterrupted run.

The representative cases are in tests/unit/train/test_phases.py.
"""

from dataclasses import replace

import helpers
import pytest
import scenarios
import torch
from cases.gan import (
    assert_freezing_in_validation_is_undone,
    assert_gan_matches_plain_loop,
    assert_gan_survives_lost_worker,
    assert_unfinished_step_is_not_saved,
    centring_inputs,
    critic_step,
    gan,
    generator_step,
)

import raytrainer as rt


@scenarios.OTHER_SETUPS
def test_phases_match_the_plain_loop_and_resume(trainer, workers, strategy):
    assert_gan_matches_plain_loop(trainer, workers, strategy)


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("fsdp", 1)])
def test_worker_lost_between_two_phases_changes_nothing(trainer, tmp_path, strategy, rank):
    assert_gan_survives_lost_worker(trainer, tmp_path, strategy, rank)


@pytest.mark.parametrize("workers", [2])
def test_step_with_unfinished_phases_is_not_saved(trainer, workers):
    assert_unfinished_step_is_not_saved(trainer, workers)


def test_each_phase_draws_its_own_random_numbers_on_any_worker_count(trainer):
    def noisy(step, name):
        def call(model, batch):
            rt.context().log(name, noise := torch.rand(()))
            return step(model, [batch[0] + noise, batch[1]])

        return call

    learner = replace(
        gan(critic_step=noisy(critic_step, "a"), generator_step=noisy(generator_step, "b")),
        micro_batch_size=2,
    )
    single, distributed = (
        trainer(workers=n, deterministic=True).fit(learner, helpers.loader()) for n in (0, 3)
    )
    helpers.assert_same_bits(single.model, distributed.model)
    assert scenarios.curves(single)[1]["a"] != scenarios.curves(single)[1]["b"]


def test_check_finds_the_phase_that_mixes_samples(trainer):
    findings = (
        trainer(workers=2).check(gan(generator_step=centring_inputs), helpers.loader()).findings
    )
    assert findings[0].kind == "cutting"
    outside = gan(
        generator_step=lambda model, batch: generator_step(model, [batch[0] - batch[0].mean(0)])
    )
    assert trainer(workers=2).check(outside, helpers.loader()).ok


@pytest.mark.parametrize(("workers", "strategy"), [(2, "fsdp")])
def test_freezing_in_validation_is_undone(trainer, workers, strategy):
    assert_freezing_in_validation_is_undone(trainer, workers, strategy)
