"""Tests learning rate schedulers: resuming, changing, an unknown length, and the warnings.

The oracle is the unbroken run with the schedule that the code describes.
"""

import helpers
import pytest
import torch
from cases.lr_schedules import (
    QUICK_NEEDING_TOTAL,
    SCHEDULES,
    STREAM,
    assert_changed_schedule_applies,
    assert_restored_without_a_replay,
    assert_step_gets_a_count_or_a_metric,
    assert_unknown_total_is_refused,
    fit,
)
from stateful_schedules import assert_schedule_resumes
from torch.optim import lr_scheduler as lr

import raytrainer as rt
from raytrainer.optim.scheduler_digest import digest_scheduler


@pytest.mark.parametrize("name", ["warm-up"])
def test_unchanged_schedule_is_restored_without_a_replay(trainer, name):
    assert_restored_without_a_replay(trainer, name)


@pytest.mark.parametrize(("before", "after"), [(SCHEDULES["milestones"], SCHEDULES["cosine"])])
def test_changed_schedule_applies_from_the_next_step(trainer, before, after):
    assert_changed_schedule_applies(trainer, before, after)


@pytest.mark.parametrize(("name", "how"), [("the step", "made longer"), ("the loss", "stopped")])
def test_schedule_that_reads_more_than_its_count_resumes(trainer, name, how):
    """tests/system/exhaustive resumes every schedule in every way."""
    assert_schedule_resumes(trainer, name, how)


@pytest.mark.parametrize("every", ["step", "epoch"])
def test_new_learning_rate_replays_the_schedule_with_each_steps_context(trainer, every):
    def factor(count):
        context = rt.context()
        return 1 - (context.step + 3 * context.epoch + 7 * len(context.history)) / 200

    def rates(rate, **settings):
        learner = helpers.learner(
            optimizer=lambda model: torch.optim.SGD(model.parameters(), rate),
            scheduler=lambda o, _: lr.MultiplicativeLR(o, factor),
            schedule_every=every,
        )
        result = trainer(max_steps=12, **settings).fit(learner, helpers.loader())
        return rt.open_run(result.path).steps()["lr"].to_pylist()[7:]

    rates(0.05, name="r", callbacks=[helpers.stop_at(7)])
    assert rates(0.01, name="r") == rates(0.01)


@pytest.mark.parametrize("name", QUICK_NEEDING_TOTAL)
def test_scheduler_that_needs_an_unknown_total_is_refused_before_any_step(trainer, name):
    assert_unknown_total_is_refused(trainer, name)


def test_epoch_schedule_needs_the_number_of_epochs(trainer):
    learner = helpers.learner(scheduler=SCHEDULES["cosine"], schedule_every="epoch")
    with pytest.raises(rt.ConfigError, match=r"Trainer\(epochs="):
        trainer(max_steps=5).fit(learner, STREAM)
    assert trainer(epochs=2).fit(learner, STREAM).steps == 6


@pytest.mark.parametrize(
    "scheduler",
    [
        SCHEDULES["a function"],
        SCHEDULES["milestones"],
        lambda o, total: lr.OneCycleLR(o, 0.02, total_steps=total or 10),
        lambda o, _: lr.LambdaLR(o, lambda step: [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4][step]),
    ],
)
def test_scheduler_that_needs_no_total_trains_on_a_stream(trainer, scheduler):
    made = []

    def optimizer(model):
        made.append(scheduler(helpers.sgd(model), None))
        made[0].optimizer.register_step_post_hook(lambda *_: made[0].step())
        return made[0].optimizer

    result = trainer(epochs=2).fit(helpers.learner(scheduler=scheduler), STREAM)
    helpers.assert_close(
        result.model, helpers.plain_loop(helpers.loader(), optimizer=optimizer, epochs=2)
    )


def test_scheduler_that_fails_late_on_an_unknown_total_names_max_steps(trainer):
    def scheduler(optimizer, total):
        return lr.LambdaLR(optimizer, lambda n: 1 if n < 2 else 1 - rt.context().step / total)

    with pytest.raises(rt.ConfigError, match="max_steps"):
        trainer().fit(helpers.learner(scheduler=scheduler), STREAM)


def warnings_before_step_2(trainer, scheduler, train=None, **fields):
    """Return the warnings after the first step of a run with 10 epochs of 16 steps."""
    run_trainer = trainer(epochs=10, checkpoints=None, callbacks=[helpers.stop_at(1)])
    return run_trainer.fit(
        helpers.learner(scheduler=scheduler, **fields), train or helpers.loader(32, 2)
    ).warnings


class Halving:
    """Halves the rate for each epoch that its `step` is given."""

    def __init__(self, optimizer, _):
        self.groups = optimizer.param_groups

    def step(self, epoch):
        self.groups[0]["lr"] = 0.05 * 0.5**epoch


FOR_EPOCHS = {
    "steps": lambda o, _: lr.StepLR(o, 5),
    "milestones": lambda o, _: lr.MultiStepLR(o, [6], 0.5),
    "exponential": lambda o, _: lr.ExponentialLR(o, 0.9),
    "cosine": lambda o, _: lr.CosineAnnealingLR(o, 10),
    "restarts": lambda o, _: lr.CosineAnnealingWarmRestarts(o, 5),
    "one cycle": lambda o, _: lr.OneCycleLR(o, 0.1, total_steps=10),
    "linear": lambda o, _: lr.LinearLR(o, 1, 0.1, 10),
    "a function": lambda o, _: lr.LambdaLR(o, lambda epoch: 0.8**epoch),
    "warm-up": lambda o, _: SCHEDULES["warm-up"](o, 7),
    "a class": Halving,
}
FOR_STEPS = {name: SCHEDULES[name] for name in ("one cycle", "cosine", "warm-up")} | {
    "thirds": lambda o, total: lr.StepLR(o, total // 3),
    "milestones": lambda o, total: lr.MultiStepLR(o, [total // 2, 3 * total // 4]),
    "exponential": lambda o, total: lr.ExponentialLR(o, 0.001 ** (1 / total)),
    "polynomial": lambda o, total: lr.PolynomialLR(o, total, 2),
    "only a warm-up": lambda o, _: lr.LinearLR(o, total_iters=5),
    "inverse root": lambda o, _: lr.LambdaLR(o, lambda n: min((n + 1) / 4, 2 / (n + 1) ** 0.5)),
    "restarts": lambda o, _: lr.CosineAnnealingWarmRestarts(o, 16),
    "cyclic": lambda o, _: lr.CyclicLR(o, 0.01, 0.1, 5),
}


@pytest.mark.parametrize("name", FOR_EPOCHS)
def test_epoch_schedule_that_is_stepped_every_step_gets_a_warning(trainer, name):
    (warning,) = warnings_before_step_2(trainer, FOR_EPOCHS[name])
    assert 'schedule_every="epoch"' in warning


def test_epoch_schedule_warning_covers_streams_but_not_schedule_every_epoch(trainer):
    stream = rt.Shards(lambda shard: helpers.loader(32, 2))
    assert "schedule_every" in warnings_before_step_2(trainer, FOR_EPOCHS["steps"], stream)[0]
    assert warnings_before_step_2(trainer, FOR_EPOCHS["steps"], schedule_every="epoch") == []


@pytest.mark.parametrize("name", FOR_STEPS)
def test_step_schedule_gets_no_warning(trainer, name):
    assert warnings_before_step_2(trainer, FOR_STEPS[name]) == []


def test_previewing_a_schedule_has_no_side_effects(trainer, capsys):
    calls = []

    def factor(step):
        calls.append(step)
        print("rate", step)
        return 0.1 ** len(calls)

    result, rates = fit(trainer, lambda optimizer, _: lr.LambdaLR(optimizer, factor))
    assert "schedule_every" in result.warnings[0]
    assert calls == list(range(13))
    assert rates == pytest.approx([0.05 * 0.1**count for count in range(1, 13)])
    assert capsys.readouterr().out.count("rate 5") == 1


@pytest.mark.parametrize(("argument", "counts"), [("eval_step", True), ("epoch_loss", False)])
def test_scheduler_step_gets_a_count_or_a_metric_by_its_argument_name(trainer, argument, counts):
    assert_step_gets_a_count_or_a_metric(trainer, argument, counts)


def test_scheduler_digest_does_not_depend_on_lazy_imports(monkeypatch):
    optimizer = helpers.sgd(helpers.linear())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n and rt.context().loss)
    monkeypatch.setattr(rt, "context", rt.context)
    used = digest_scheduler(scheduler, optimizer)
    monkeypatch.delitem(vars(rt), "context")  # As in a new worker: the package imports lazily.
    assert digest_scheduler(scheduler, optimizer) == used
