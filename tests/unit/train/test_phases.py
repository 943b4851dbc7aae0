"""Several optimizer updates in one step (phases), against a plain loop that trains a GAN."""

from dataclasses import replace

import helpers
import pytest
import scenarios
import torch
from cases.gan import (
    EPOCHS,
    assert_gan_matches_plain_loop,
    assert_gan_survives_lost_worker,
    critic_step,
    gan,
    gan_model,
    generator_step,
    phases,
    plain_loop,
)

import raytrainer as rt


@scenarios.QUICK_SETUPS
def test_phases_match_the_plain_loop_and_resume(trainer, workers, strategy):
    assert_gan_matches_plain_loop(trainer, workers, strategy)


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0)])
def test_worker_lost_between_two_phases_changes_nothing(trainer, tmp_path, strategy, rank):
    assert_gan_survives_lost_worker(trainer, tmp_path, strategy, rank)


def test_first_phase_need_not_run_in_every_step(trainer):
    result = trainer(epochs=EPOCHS).fit(gan(every=(3, 1)), helpers.loader())
    model, records = plain_loop((3, 1))
    helpers.assert_close(result.model, model)
    assert result.metrics["train/loss"] == pytest.approx(records["critic"][9][0])


def test_stop_within_a_step_waits_for_the_last_phase(trainer):
    def stopping(model, batch):
        if rt.context().step == 4 and rt.context().rank == 1:
            rt.context().stop()
        return critic_step(model, batch)

    runner = trainer(name="gan", workers=2, epochs=EPOCHS)
    assert runner.fit(gan(critic_step=stopping), helpers.loader()).steps == 4
    helpers.assert_close(
        runner.fit(gan(critic_step=stopping), helpers.loader()).model, plain_loop()[0]
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_step_with_unfinished_phases_is_not_saved(trainer, workers):
    def failing(model, batch):
        assert rt.context().step != 6
        return generator_step(model, batch)

    runner = trainer(name="gan", workers=workers, epochs=EPOCHS)
    with pytest.raises(rt.TrainingError, match="The checkpoint of step 3 stands"):
        runner.fit(gan(generator_step=failing), helpers.loader())
    helpers.assert_close(runner.fit(gan(), helpers.loader()).model, plain_loop()[0])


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


def test_phase_that_is_never_finite_fails_although_the_other_is(trainer):
    learner = gan(
        generator_step=lambda model, batch: generator_step(model, batch) * torch.nan, every=(1, 1)
    )
    with pytest.raises(rt.TrainingError, match=r"'generator'.*10 steps in a row"):
        trainer(epochs=5).fit(learner, helpers.loader())


def centring_inputs(model, batch):
    """Mix the samples inside the generator's call, by a hook."""
    with model.generator.register_forward_pre_hook(lambda _, args: args[0] - args[0].mean(0)):
        return generator_step(model, batch)


def test_check_finds_the_phase_that_mixes_samples(trainer):
    findings = (
        trainer(workers=2).check(gan(generator_step=centring_inputs), helpers.loader()).findings
    )
    assert findings[0].kind == "cutting"
    outside = gan(
        generator_step=lambda model, batch: generator_step(model, [batch[0] - batch[0].mean(0)])
    )
    assert trainer(workers=2).check(outside, helpers.loader()).ok


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: helpers.learner(phases=phases()), "take the place of step and optimizer"),
        (lambda: rt.Learner(model=gan_model, phases=phases() * 2), "its own name"),
        (lambda: gan(every=(2, 3)), "give one every=1"),
        (lambda: rt.Phase("a/b", critic_step, helpers.sgd), "without a slash"),
        (lambda: rt.Phase("a", critic_step, torch.optim.SGD), "lambda model: SGD"),
        (lambda: rt.Learner(model=gan_model), "step=None"),
    ],
)
def test_invalid_phases_are_refused(build, message):
    with pytest.raises(rt.ConfigError, match=message):
        build()


def freezing(model, batch):
    model.generator.requires_grad_(False)
    return critic_step(model, [tensor.clone() for tensor in batch])


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (2, "fsdp")])
def test_freezing_in_validation_is_undone(trainer, workers, strategy):
    runner = trainer(workers=workers, strategy=strategy, epochs=EPOCHS)
    result = runner.fit(gan(critic_step=freezing), helpers.loader(), helpers.loader())
    helpers.assert_close(result.model, plain_loop()[0], 1e-5)


def test_check_unfreezes_what_the_previous_phase_froze(trainer):
    def mixing(model, batch):
        model.critic.requires_grad_(False)
        return centring_inputs(model, batch)

    findings = (
        trainer(workers=2)
        .check(gan(critic_step=freezing, generator_step=mixing), helpers.loader())
        .findings
    )
    assert findings[0].kind == "cutting"
    assert "The output of model.generator" in findings[0].message
