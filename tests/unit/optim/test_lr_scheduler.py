"""A resumed schedule gives the rates of the one that the code describes, and is there at once."""

from types import SimpleNamespace

import helpers
import pytest
import torch
from torch.optim import lr_scheduler as lr

import raytrainer as rt
from raytrainer.optim.scheduler_digest import digest_scheduler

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
    result = trainer(max_steps=12, **settings).fit(
        helpers.learner(scheduler=scheduler), helpers.loader()
    )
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
        fit(trainer, counting, name="r", callbacks=[helpers.stop_at(stop)])
    stepped.clear()
    resumed, resumed_rates = fit(trainer, counting, name="r")
    assert (len(stepped), resumed_rates) == (1 + 4, rates)
    helpers.assert_same_bits(resumed.model, whole.model)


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
    fit(trainer, before, name="r", callbacks=[helpers.stop_at(7)])
    assert fit(trainer, after, name="r")[1][7:] == fit(trainer, after)[1][7:]


class WarmMomentum(lr.LRScheduler):
    def get_lr(self):
        if self.last_epoch <= 3:
            self.optimizer.param_groups[0]["momentum"] = 0.5 + 0.1 * self.last_epoch
        return self.base_lrs


def test_a_setting_that_the_schedule_has_left_behind_resumes(trainer):
    def scheduler(optimizer, _):
        return WarmMomentum(optimizer)

    fit(trainer, scheduler, name="r", callbacks=[helpers.stop_at(7)])
    resumed = fit(trainer, scheduler, name="r")[0]
    helpers.assert_same_bits(resumed.model, fit(trainer, scheduler)[0].model)


def test_a_plateau_inside_another_scheduler_resumes(trainer):
    class Late:
        def __init__(self, optimizer, _):
            self.inner = lr.ReduceLROnPlateau(optimizer, patience=1, threshold=0.99)

        def step(self, metric):
            self.inner.step(metric)

    fit(trainer, Late, name="r", monitor="train/loss", callbacks=[helpers.stop_at(7)])
    rates = fit(trainer, Late, monitor="train/loss")[1]
    assert fit(trainer, Late, name="r", monitor="train/loss")[1] == rates
    assert rates[-1] < rates[0]


class Cooling(rt.Callback):
    """It changes after the scheduler has read it."""

    def __init__(self):
        self.heat = {"now": 1.0}

    def on_step_end(self, context):
        self.heat["now"] *= 0.9

    def state_dict(self):
        return self.heat

    def load_state_dict(self, state):
        self.heat.update(state)


class ByLoss:
    """It has no `state_dict`."""

    def __init__(self, optimizer, _):
        self.optimizer, self.total = optimizer, 0.0

    def step(self):
        self.total += rt.context().loss
        self.optimizer.param_groups[0]["lr"] = 0.05 / (1 + self.total / 10)


def by_history(step):
    return 1 / (1 + rt.context().history[-1]["train/loss"]) if step > 3 else 1


def by_weights(optimizer, _):
    weight = optimizer.param_groups[0]["params"][0]
    return lr.LambdaLR(optimizer, lambda step: 1 / (1 + weight.detach().norm().item()))


def by_dict(heat):
    return lambda o, _: lr.LambdaLR(o, lambda step: heat["now"])


READING = {
    "the epoch": lambda _: lambda o, _: lr.LambdaLR(o, lambda n: 0.5 ** rt.context().epoch),
    "the step": lambda _: lambda o, _: lr.MultiplicativeLR(o, lambda n: 1 - rt.context().step / 50),
    "the history": lambda _: lambda o, _: lr.LambdaLR(o, by_history),
    "the loss": lambda _: ByLoss,
    "the weights": lambda _: by_weights,
    "a callback": lambda cooling: lambda o, _: lr.LambdaLR(o, lambda n: cooling.heat["now"]),
    "a shared dict": lambda cooling: by_dict(cooling.heat),
}


def fit_reading(trainer, kind, *callbacks, cooling=None, every="step", max_steps=12, **settings):
    cooling = cooling or Cooling()
    learner = helpers.learner(scheduler=READING[kind](cooling), schedule_every=every)
    own = trainer(max_steps=max_steps, callbacks=[cooling, *callbacks], **settings)
    return own.fit(learner, helpers.loader())


@pytest.mark.parametrize("how", ["stopped", "by epochs", "made longer", "same objects"])
@pytest.mark.parametrize("name", READING)
def test_a_schedule_that_reads_more_than_its_count_resumes(trainer, name, how):
    options = {"every": "epoch" if how == "by epochs" else "step"}
    whole = fit_reading(trainer, name, **options)
    options |= {"cooling": Cooling() if how == "same objects" else None}

    def again(*callbacks, **settings):
        return fit_reading(trainer, name, *callbacks, name="r", **options, **settings)

    for stop in (6, 9) if how == "made longer" else (6, 7):
        again(max_steps=stop) if how == "made longer" else again(helpers.stop_at(stop))
    resumed = again()
    helpers.assert_same_bits(resumed.model, whole.model)
    assert resumed.warnings == whole.warnings


@pytest.mark.parametrize("every", ["step", "epoch"])
def test_a_new_rate_takes_such_a_schedule_through_each_steps_context(trainer, every):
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


@pytest.mark.parametrize("holder", [dict, SimpleNamespace])
def test_a_changed_setting_that_a_schedule_reads_applies_from_the_next_step(trainer, holder):
    def scheduler(gamma):
        config = holder(gamma=gamma)
        if holder is dict:
            return lambda o, _: lr.LambdaLR(o, lambda step: config["gamma"] ** step)
        return lambda o, _: lr.LambdaLR(o, lambda step: config.gamma**step)

    fit(trainer, scheduler(0.9), name="r", callbacks=[helpers.stop_at(7)])
    assert fit(trainer, scheduler(0.8), name="r")[1][7:] == fit(trainer, scheduler(0.8))[1][7:]


def warm_up(steps):
    def scheduler(optimizer, total):
        def factor(step):
            return (step + 1) / steps if step < steps else (total - step) / (total - steps)

        return lr.LambdaLR(optimizer, factor)

    return scheduler


class OwnCounter:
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
STREAM = rt.Shards(lambda shard: iter(helpers.loader()))


@pytest.mark.parametrize("name", NEEDING_TOTAL)
def test_a_scheduler_that_needs_an_unknown_total_is_refused_before_any_step(trainer, name):
    calls = []
    learner = helpers.learner(
        step=lambda *given: calls.append(1) or helpers.mse(*given), scheduler=NEEDING_TOTAL[name]
    )
    with pytest.raises(rt.ConfigError, match=r"needs `total`.*max_steps"):
        trainer(epochs=2).fit(learner, STREAM)
    assert not calls
    assert trainer(max_steps=5).fit(learner, STREAM).steps == 5


def test_by_epochs_it_is_their_number_that_is_needed(trainer):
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
def test_a_scheduler_that_does_without_total_trains_a_stream(trainer, scheduler):
    made = []

    def optimizer(model):
        made.append(scheduler(helpers.sgd(model), None))
        made[0].optimizer.register_step_post_hook(lambda *_: made[0].step())
        return made[0].optimizer

    result = trainer(epochs=2).fit(helpers.learner(scheduler=scheduler), STREAM)
    helpers.assert_close(
        result.model, helpers.plain_loop(helpers.loader(), optimizer=optimizer, epochs=2)
    )


def test_a_scheduler_that_cannot_be_tried_ahead_names_max_steps_when_it_fails(trainer):
    def scheduler(optimizer, total):
        return lr.LambdaLR(optimizer, lambda n: 1 if n < 2 else 1 - rt.context().step / total)

    with pytest.raises(rt.ConfigError, match="max_steps"):
        trainer().fit(helpers.learner(scheduler=scheduler), STREAM)


def warnings_before_step_2(trainer, scheduler, train=None, **fields):
    """Of a run of 10 epochs, each of 16 steps."""
    own = trainer(epochs=10, checkpoints=None, callbacks=[helpers.stop_at(1)])
    return own.fit(
        helpers.learner(scheduler=scheduler, **fields), train or helpers.loader(32, 2)
    ).warnings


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
    stream = rt.Shards(lambda shard: helpers.loader(32, 2))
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
    learner = helpers.learner(scheduler=lambda *_: kind(), valid_step=helpers.scripted([0.25]))
    trainer(checkpoints=None).fit(learner, helpers.loader(), helpers.loader())
    assert given == ([1, 2, 3] if counts else [0.25])


def test_a_schedulers_digest_does_not_depend_on_what_the_process_has_imported(monkeypatch):
    optimizer = helpers.sgd(helpers.linear())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n and rt.context().loss)
    monkeypatch.setattr(rt, "context", rt.context)
    used = digest_scheduler(scheduler, optimizer)
    monkeypatch.delitem(vars(rt), "context")  # As in a new worker: the package imports lazily.
    assert digest_scheduler(scheduler, optimizer) == used
