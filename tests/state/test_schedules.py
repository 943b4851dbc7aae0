"""A resumed schedule gives the rates of the one that the code describes, and is there at once."""

import kit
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
    result = trainer(max_steps=12, **settings).fit(kit.learner(scheduler=scheduler), kit.loader())
    return result, rt.open_run(result.path).steps()["lr"].to_pylist()


@pytest.mark.parametrize("name", SCHEDULES)
def test_an_unchanged_schedule_is_not_stepped_through_again(trainer, name):
    stepped = []

    def counting(optimizer, total):
        scheduler = SCHEDULES[name](optimizer, total)
        kind = type(scheduler)
        step = {"step": lambda self: (stepped.append(1), kind.step(self))}
        scheduler.__class__ = type(kind.__name__, (kind,), step)
        return scheduler

    whole, rates = fit(trainer, counting)
    for stop in (7, 8):
        fit(trainer, counting, name="r", callbacks=[kit.stop_at(stop)])
    stepped.clear()
    resumed, resumed_rates = fit(trainer, counting, name="r")
    assert (len(stepped), resumed_rates) == (1 + 4, rates)
    kit.assert_same_bits(resumed.model, whole.model)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (SCHEDULES["a function"], lambda o, _: lr.LambdaLR(o, lambda step: 0.8**step)),
        (SCHEDULES["milestones"], lambda o, _: lr.MultiStepLR(o, [3, 10], 0.1)),
        (SCHEDULES["milestones"], SCHEDULES["cosine"]),
        (None, SCHEDULES["cosine"]),
    ],
)
def test_a_changed_schedule_applies_from_the_next_step(trainer, before, after):
    fit(trainer, before, name="r", callbacks=[kit.stop_at(7)])
    assert fit(trainer, after, name="r")[1][7:] == fit(trainer, after)[1][7:]


class WarmMomentum(lr.LRScheduler):
    def get_lr(self):
        if self.last_epoch <= 3:
            self.optimizer.param_groups[0]["momentum"] = 0.5 + 0.1 * self.last_epoch
        return self.base_lrs


def test_a_setting_that_the_schedule_has_left_behind_resumes(trainer):
    def scheduler(optimizer, _):
        return WarmMomentum(optimizer)

    fit(trainer, scheduler, name="r", callbacks=[kit.stop_at(7)])
    resumed = fit(trainer, scheduler, name="r")[0]
    kit.assert_same_bits(resumed.model, fit(trainer, scheduler)[0].model)


def test_a_plateau_inside_another_scheduler_resumes(trainer):
    class Late:
        def __init__(self, optimizer, _):
            self.inner = lr.ReduceLROnPlateau(optimizer, patience=1, threshold=0.99)

        def step(self, metric):
            self.inner.step(metric)

    fit(trainer, Late, name="r", monitor="train/loss", callbacks=[kit.stop_at(7)])
    rates = fit(trainer, Late, monitor="train/loss")[1]
    assert fit(trainer, Late, name="r", monitor="train/loss")[1] == rates
    assert rates[-1] < rates[0]


def test_a_schedule_that_reads_more_than_its_count_is_pointed_out(trainer):
    def scheduler(optimizer, _):
        return lr.LambdaLR(optimizer, lambda step: 0.5 ** rt.context().epoch if step else 1)

    fit(trainer, scheduler, name="r", callbacks=[kit.stop_at(7)])
    assert "more than its count of steps" in fit(trainer, scheduler, name="r")[0].warnings[0]
