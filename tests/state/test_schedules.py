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


def warnings_before_step_2(trainer, scheduler, train=None, **fields):
    """Of a run of 10 epochs, each of 16 steps."""
    own = trainer(epochs=10, checkpoints=None, callbacks=[kit.stop_at(1)])
    return own.fit(kit.learner(scheduler=scheduler, **fields), train or kit.loader(32, 2)).warnings


class Halving:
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
def test_a_schedule_that_was_meant_for_epochs_is_pointed_out(trainer, name):
    (warning,) = warnings_before_step_2(trainer, FOR_EPOCHS[name])
    assert 'schedule_every="epoch"' in warning


def test_also_for_a_stream_but_not_if_it_is_stepped_by_epochs(trainer):
    stream = rt.Shards(lambda shard: kit.loader(32, 2))
    assert "schedule_every" in warnings_before_step_2(trainer, FOR_EPOCHS["steps"], stream)[0]
    assert warnings_before_step_2(trainer, FOR_EPOCHS["steps"], schedule_every="epoch") == []


@pytest.mark.parametrize("name", FOR_STEPS)
def test_a_schedule_for_steps_gets_no_warning(trainer, name):
    assert warnings_before_step_2(trainer, FOR_STEPS[name]) == []


def test_looking_ahead_in_a_schedule_leaves_no_trace(trainer, capsys):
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


@pytest.mark.parametrize(
    ("argument", "counts"),
    [
        *[(name, True) for name in ("accumulated_steps", "eval_step", "val_iter", "numUpdates")],
        *[(name, True) for name in ("steps_accumulated", "epoch_value", "t", "interval: int")],
        *[(name, False) for name in ("epoch_loss", "val_acc", "loss_at_epoch", "value", "acc1")],
    ],
)
def test_a_schedulers_step_gets_what_its_argument_is_named_for(trainer, argument, counts):
    given = []
    scope = {"given": given}
    exec(f"def step(self, {argument}): given.append({argument.partition(':')[0]})", scope)
    kind = type("Own", (), {"step": scope["step"]})
    learner = kit.learner(scheduler=lambda *_: kind(), valid_step=kit.scripted([0.25]))
    trainer(checkpoints=None).fit(learner, kit.loader(), kit.loader())
    assert given == ([1, 2, 3] if counts else [0.25])
