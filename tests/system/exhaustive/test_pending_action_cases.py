"""Hooks, saves and validations run exactly once in rare cases, against an uninterrupted run.

The representative cases are in tests/unit/train/test_actions.py.
"""

import contextlib
import time

import fault_injection
import helpers
import pytest
from cases.actions import (
    assert_plateau_scheduler_follows_scores,
    assert_weights_of_failed_hook_are_not_saved,
)
from fault_injection import Strike
from ray.train import ScalingConfig

import raytrainer as rt


def test_save_timer_survives_a_lost_worker(trainer, tmp_path):
    slow = helpers.At(2, lambda _: time.sleep(2))
    injector = Strike(tmp_path / "struck", fault_injection.kill, "on_step_end", step=2, rank=1)
    checkpoints = rt.Checkpoints(every=rt.Every(seconds=2), keep=[list])
    runner = trainer(workers=ScalingConfig(num_workers=(1, 2)), checkpoints=checkpoints)
    runner.callbacks = [slow, injector]
    result = runner.fit(helpers.learner(), helpers.loader(20, 2))
    assert 3 in [checkpoint.step for checkpoint in rt.open_run(result.path).checkpoints]


@pytest.mark.parametrize(
    ("hook", "change"), [("on_epoch_end", lambda weight: weight.data.mul_(0.5))]
)
def test_hook_that_raises_after_changing_weights_is_not_saved(trainer, tmp_path, hook, change):
    assert_weights_of_failed_hook_are_not_saved(trainer, tmp_path, hook, change)


@pytest.mark.parametrize(
    ("source", "scores", "rates"),
    [
        ("the step", [1, 2, 3, 4], [0.05] * 4),
        ("on_validation_end", [1, 2, 3, 4], [0.05] * 4),
        ("on_validation_end", [1, 2, 0, 4], [0.05] * 3 + [0.005]),
        ("on_epoch_end", [1, 2, 3, 4], [0.05] * 4),
    ],
)
def test_plateau_scheduler_follows_monitor_mode_wherever_it_is_logged(
    trainer, source, scores, rates
):
    assert_plateau_scheduler_follows_scores(trainer, source, scores, rates)


@pytest.mark.parametrize(
    ("step", "fault"), [(2, fault_injection.fail), (6, lambda: rt.context().stop())]
)
def test_interrupted_forced_validation_runs_on_resume(trainer, tmp_path, step, fault):
    def loop(training):
        while not training.should_stop():
            training.train()
            training.validate(force=True)
            training.save()

    def step_function(model, batch):
        if rt.context().step == step == 6 and helpers.once(tmp_path / "struck"):
            fault()
        return helpers.mse(model, batch)

    saving = rt.Checkpoints(every=rt.Every(steps=2))
    settings = {"loop": loop, "checkpoints": saving, "validate_every": rt.Every(epochs=9)}
    injector = Strike(tmp_path / "struck", fault, "on_step_end", step=2 if step == 2 else None)
    with contextlib.suppress(rt.TrainingError):
        fault_injection.fit(
            trainer, injector, name="r", learner={"step": step_function}, **settings
        )
    assert rt.open_run(tmp_path / "runs/r").checkpoint().step == step
    resumed = fault_injection.fit(trainer, name="r", learner={"step": step_function}, **settings)
    assert resumed.history == fault_injection.fit(trainer, **settings).history


def test_should_stop_has_no_side_effects(trainer):
    def loop(training):
        while not training.should_stop():
            for call in (training.train, training.validate, training.save):
                call()
                if rt.context().rank == 1:
                    training.should_stop()

    settings = {"workers": 2, "validate_every": rt.Every(epochs=2)}
    result = fault_injection.fit(trainer, loop=loop, **settings)
    fault_injection.assert_same_end(result, fault_injection.fit(trainer, **settings))
