"""Learning rate schedules that read more of a run's state than their own count."""

import helpers
from torch.optim import lr_scheduler as lr

import raytrainer as rt

WAYS_TO_RESUME = ("stopped", "by epochs", "made longer", "same objects")


class Cooling(rt.Callback):
    """Changes a value after each step, when the scheduler has already read it."""

    def __init__(self):
        self.heat = {"now": 1.0}

    def on_step_end(self, context):
        self.heat["now"] *= 0.9

    def state_dict(self):
        return self.heat

    def load_state_dict(self, state):
        self.heat.update(state)


class ByLoss:
    """Lowers the rate by the sum of the losses, and has no `state_dict`."""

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


# Each entry takes the `Cooling` callback, and returns a scheduler factory.
STATE_READING_SCHEDULES = {
    "the epoch": lambda _: lambda o, _: lr.LambdaLR(o, lambda n: 0.5 ** rt.context().epoch),
    "the step": lambda _: lambda o, _: lr.MultiplicativeLR(o, lambda n: 1 - rt.context().step / 50),
    "the history": lambda _: lambda o, _: lr.LambdaLR(o, by_history),
    "the loss": lambda _: ByLoss,
    "the weights": lambda _: by_weights,
    "a callback": lambda cooling: lambda o, _: lr.LambdaLR(o, lambda n: cooling.heat["now"]),
    "a shared dict": lambda cooling: by_dict(cooling.heat),
}


def fit_reading(
    trainer, schedule, *callbacks, cooling=None, every="step", max_steps=12, **settings
):
    cooling = cooling or Cooling()
    learner = helpers.learner(
        scheduler=STATE_READING_SCHEDULES[schedule](cooling), schedule_every=every
    )
    run_trainer = trainer(max_steps=max_steps, callbacks=[cooling, *callbacks], **settings)
    return run_trainer.fit(learner, helpers.loader())


def assert_schedule_resumes(trainer, name, how):
    """Assert that a run which resumes twice, in one of `WAYS_TO_RESUME`, equals an unbroken one."""
    options = {"every": "epoch" if how == "by epochs" else "step"}
    unbroken = fit_reading(trainer, name, checkpoints=None, **options)
    options |= {"cooling": Cooling() if how == "same objects" else None}

    def resume(*callbacks, **settings):
        return fit_reading(trainer, name, *callbacks, name="r", **options, **settings)

    for stop in (6, 9) if how == "made longer" else (6, 7):
        resume(max_steps=stop) if how == "made longer" else resume(helpers.stop_at(stop))
    resumed = resume()
    helpers.assert_same_bits(resumed.model, unbroken.model)
    assert resumed.warnings == unbroken.warnings
