"""Several optimizer updates in one step (phases), against a plain loop that trains a GAN."""

import helpers
import pytest
import scenarios
import torch
from cases.gan import (
    EPOCHS,
    assert_freezing_in_validation_is_undone,
    assert_gan_matches_plain_loop,
    assert_unfinished_step_is_not_saved,
    centring_inputs,
    critic_step,
    freezing,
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


@pytest.mark.parametrize("workers", [0])
def test_step_with_unfinished_phases_is_not_saved(trainer, workers):
    assert_unfinished_step_is_not_saved(trainer, workers)


def test_phase_that_is_never_finite_fails_although_the_other_is(trainer):
    learner = gan(
        generator_step=lambda model, batch: generator_step(model, batch) * torch.nan, every=(1, 1)
    )
    with pytest.raises(rt.TrainingError, match=r"'generator'.*10 steps in a row"):
        trainer(epochs=5).fit(learner, helpers.loader())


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


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp")])
def test_freezing_in_validation_is_undone(trainer, workers, strategy):
    assert_freezing_in_validation_is_undone(trainer, workers, strategy)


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
