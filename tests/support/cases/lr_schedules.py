"""Learning rate schedules, and assertions on runs that resume or change them."""

from types import SimpleNamespace

import helpers
import pytest
from torch.optim import lr_scheduler as lr

import raytrainer as rt

SCHEDULES = {
    "one cycle": lambda o, total: lr.OneCycleLR(o, 0.02, total_steps=total),
    "cosine": lr.CosineAnnealingLR,
    "milestones": lambda o, _: lr.MultiStepLR(o, [3, 10], 0.5),
    "warm-up": lambda o, total: lr.SequentialLR(
        o, [lr.LinearLR(o, total_iters=3), lr.CosineAnnealingLR(o, total)], [3]
    ),
    "a function": lambda o, _: lr.LambdaLR(o, lambda step: 0.9**step),
}


def fit(trainer, scheduler, **settings):
    """Fit for 12 steps. Return the result and each step's learning rate."""
    result = trainer(max_steps=12, **settings).fit(
        helpers.learner(scheduler=scheduler), helpers.loader()
    )
    return result, rt.open_run(result.path).steps()["lr"].to_pylist()


def assert_restored_without_a_replay(trainer, name):
    """Stop twice and resume. The scheduler may only be stepped for the remaining steps."""
    stepped = []

    def counting(optimizer, total):
        scheduler = SCHEDULES[name](optimizer, total)
        scheduler_class = type(scheduler)
        step = {"step": lambda self: (stepped.append(1), scheduler_class.step(self))}
        scheduler.__class__ = type(scheduler_class.__name__, (scheduler_class,), step)
        return scheduler

    unbroken, rates = fit(trainer, counting)
    for stop in (7, 8):
        fit(trainer, counting, name="r", callbacks=[helpers.stop_at(stop)])
    stepped.clear()
    resumed, resumed_rates = fit(trainer, counting, name="r")
    assert (len(stepped), resumed_rates) == (1 + 4, rates)
    helpers.assert_same_bits(resumed.model, unbroken.model)


def assert_changed_schedule_applies(trainer, before, after):
    """Stop with one schedule, and resume with the rates of an unbroken run of another."""
    fit(trainer, before, name="r", callbacks=[helpers.stop_at(7)])
    assert fit(trainer, after, name="r")[1][7:] == fit(trainer, after)[1][7:]


def warm_up(steps):
    """Return a schedule that reads `total` only after `steps` steps."""

    def scheduler(optimizer, total):
        def factor(step):
            return (step + 1) / steps if step < steps else (total - step) / (total - steps)

        return lr.LambdaLR(optimizer, factor)

    return scheduler


class OwnCounter:
    """Reads `total` only after 5000 steps."""

    def __init__(self, optimizer, total):
        self.groups, self.calls = optimizer.param_groups, 0
        self.config = SimpleNamespace(total=total)

    def step(self):
        self.calls += 1
        self.groups[0]["lr"] = 0.05 * (
            1 if self.calls < 5000 else 1 - self.calls / self.config.total
        )


NEEDING_TOTAL = {name: SCHEDULES[name] for name in ("one cycle", "cosine", "warm-up")} | {
    "a short warm-up": warm_up(2),
    "a long warm-up": warm_up(100_000),
    "a long sequence": lambda o, total: lr.SequentialLR(
        o, [lr.LinearLR(o, total_iters=9000), lr.CosineAnnealingLR(o, total)], [9000]
    ),
    "thirds": lambda o, total: lr.StepLR(o, total // 3),
    "a class": OwnCounter,
}
QUICK_NEEDING_TOTAL = ["cosine", "a long warm-up"]
STREAM = rt.Shards(lambda shard: iter(helpers.loader()))


def assert_unknown_total_is_refused(trainer, name):
    """Assert that an entry of `NEEDING_TOTAL` trains on a stream only with `max_steps`."""
    calls = []
    learner = helpers.learner(
        step=lambda *arguments: calls.append(1) or helpers.mse(*arguments),
        scheduler=NEEDING_TOTAL[name],
    )
    with pytest.raises(rt.ConfigError, match=r"needs `total`.*max_steps"):
        trainer(epochs=2).fit(learner, STREAM)
    assert not calls
    assert trainer(max_steps=5).fit(learner, STREAM).steps == 5


def assert_step_gets_a_count_or_a_metric(trainer, argument, counts):
    """Assert that a scheduler's `step(argument)` gets counts if `counts`, or else the metric."""
    given = []
    scope = {"given": given}
    exec(f"def step(self, {argument}): given.append({argument.partition(':')[0]})", scope)
    scheduler_class = type("Own", (), {"step": scope["step"]})
    learner = helpers.learner(
        scheduler=lambda *_: scheduler_class(), valid_step=helpers.scripted([0.25])
    )
    trainer(checkpoints=None).fit(learner, helpers.loader(), helpers.loader())
    assert given == ([1, 2, 3] if counts else [0.25])
