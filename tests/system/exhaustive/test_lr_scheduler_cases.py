"""Tests each kind of learning rate scheduler: resuming, changing and an unknown length.

The representative cases are in tests/unit/optim/test_lr_scheduler.py.
"""

from types import SimpleNamespace

import helpers
import pytest
from cases.lr_schedules import (
    NEEDING_TOTAL,
    QUICK_NEEDING_TOTAL,
    SCHEDULES,
    assert_changed_schedule_applies,
    assert_restored_without_a_replay,
    assert_step_gets_a_count_or_a_metric,
    assert_unknown_total_is_refused,
    fit,
)
from torch.optim import lr_scheduler as lr


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "warm-up"])
def test_unchanged_schedule_is_restored_without_a_replay(trainer, name):
    assert_restored_without_a_replay(trainer, name)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (SCHEDULES["a function"], lambda o, _: lr.LambdaLR(o, lambda step: 0.8**step)),
        (SCHEDULES["milestones"], lambda o, _: lr.MultiStepLR(o, [3, 10], 0.1)),
        (None, SCHEDULES["cosine"]),
    ],
)
def test_changed_schedule_applies_from_the_next_step(trainer, before, after):
    assert_changed_schedule_applies(trainer, before, after)


class WarmMomentum(lr.LRScheduler):
    """Sets the momentum in its first steps, and never again."""

    def get_lr(self):
        if self.last_epoch <= 3:
            self.optimizer.param_groups[0]["momentum"] = 0.5 + 0.1 * self.last_epoch
        return self.base_lrs


def test_momentum_that_the_schedule_set_earlier_is_restored(trainer):
    def scheduler(optimizer, _):
        return WarmMomentum(optimizer)

    fit(trainer, scheduler, name="r", callbacks=[helpers.stop_at(7)])
    resumed = fit(trainer, scheduler, name="r")[0]
    helpers.assert_same_bits(resumed.model, fit(trainer, scheduler)[0].model)


def test_plateau_scheduler_inside_another_scheduler_resumes(trainer):
    class Wrapper:
        def __init__(self, optimizer, _):
            self.inner = lr.ReduceLROnPlateau(optimizer, patience=1, threshold=0.99)

        def step(self, metric):
            self.inner.step(metric)

    fit(trainer, Wrapper, name="r", monitor="train/loss", callbacks=[helpers.stop_at(7)])
    rates = fit(trainer, Wrapper, monitor="train/loss")[1]
    assert fit(trainer, Wrapper, name="r", monitor="train/loss")[1] == rates
    assert rates[-1] < rates[0]


@pytest.mark.parametrize("holder", [dict, SimpleNamespace])
def test_changed_setting_that_a_schedule_reads_applies_from_the_next_step(trainer, holder):
    def scheduler(gamma):
        config = holder(gamma=gamma)
        if holder is dict:
            return lambda o, _: lr.LambdaLR(o, lambda step: config["gamma"] ** step)
        return lambda o, _: lr.LambdaLR(o, lambda step: config.gamma**step)

    fit(trainer, scheduler(0.9), name="r", callbacks=[helpers.stop_at(7)])
    assert fit(trainer, scheduler(0.8), name="r")[1][7:] == fit(trainer, scheduler(0.8))[1][7:]


@pytest.mark.parametrize(
    "name", [name for name in NEEDING_TOTAL if name not in QUICK_NEEDING_TOTAL]
)
def test_scheduler_that_needs_an_unknown_total_is_refused_before_any_step(trainer, name):
    assert_unknown_total_is_refused(trainer, name)


@pytest.mark.parametrize(
    ("argument", "counts"),
    [
        *[(name, True) for name in ("accumulated_steps", "val_iter", "numUpdates")],
        *[(name, True) for name in ("steps_accumulated", "epoch_value", "t", "interval: int")],
        *[(name, False) for name in ("val_acc", "loss_at_epoch", "value", "acc1")],
    ],
)
def test_scheduler_step_gets_a_count_or_a_metric_by_its_argument_name(trainer, argument, counts):
    assert_step_gets_a_count_or_a_metric(trainer, argument, counts)
