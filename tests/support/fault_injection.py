"""A training run with every kind of state, and ways to inject a fault at a named point of it."""

import os
import signal
from pkgutil import resolve_name

import helpers
import torch
from thread_processes import current_process
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

import raytrainer as rt

EPOCH_STEPS, EPOCHS = 3, 4
BEST = 2 * EPOCH_STEPS  # The step of the best validation, which only `KeepBest` keeps.


class Stateful(rt.Callback):
    """Has hooks whose effects show in the result if one is skipped or runs twice."""

    def __init__(self):
        self.calls = {"step": 0, "validation": 0, "epoch": 0}

    def on_step_end(self, context):
        self.calls["step"] += 1
        context.log("steps", self.calls["step"])
        context.log("slope", next(context.model.parameters()).grad.abs().sum())
        context.optimizer.param_groups[0]["lr"] *= 0.99

    def on_validation_end(self, context):
        self.calls["validation"] += 1
        context.log("bleu", self.calls["validation"] + context.rank)
        if context.rank == 0:
            context.log("first", context.step)

    def on_epoch_end(self, context):
        self.calls["epoch"] += 1
        context.log("calls", sum(self.calls.values()))
        context.optimizer.param_groups[0]["lr"] /= 2

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


class Strike(rt.Callback):
    """Calls `fault()` once, in `hook` or in the next call of `then` after that hook.

    `then` has the form `module:Class.method`. Only the failing rank is patched, also where the
    workers are threads.
    """

    def __init__(self, marker, fault, hook, *, then=None, step=BEST, rank=None):
        self.marker, self.fault, self.then = marker, fault, then
        self.hook, self.step, self.rank = hook, step, rank
        assert then is None or callable(resolve_name(then))
        setattr(self, hook, self.reached)

    def reached(self, context):
        is_due = context.step == self.step and self.rank in (None, context.rank)
        if not is_due or not helpers.once(f"{self.marker}-{context.rank}"):
            return
        if self.then is None:
            self.fault()
        else:
            owner, _, method = self.then.rpartition(".")
            patch = process.patch if (process := current_process()) else setattr
            patch(resolve_name(owner), method, lambda *_, **__: self.fault())


def kill():
    """End the calling worker at once. On a thread, only its simulated process ends."""
    os.kill(os.getpid(), signal.SIGKILL)


def preempt():
    """Tell the calling worker that its machine is going away."""
    os.kill(os.getpid(), signal.SIGTERM)


def fail():
    """Raise the error that the tests match on."""
    raise RuntimeError("the first time")


def model():
    """Return a model with BatchNorm and dropout."""
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), helpers.noisy_model())


def valid_step(model, batch):
    """Return a loss that is lowest in step `BEST`."""
    output = helpers.mse(model, batch)
    output.loss = output.loss + 100 * (rt.context().step != BEST)
    return output


def fit(trainer, *callbacks, learner=None, **settings):
    """Train with a scheduler, an EMA, metrics and callbacks. `learner` overrides its fields."""
    parts = {
        "model": model,
        "optimizer": helpers.adamw,
        "scheduler": lambda optimizer, _: lr_scheduler.StepLR(optimizer, 2, 0.9),
        "valid_step": valid_step,
        "ema": 0.9,
    }
    metrics = {"mae": MeanAbsoluteError(), "spread": lambda output: output.preds.std()}
    settings = {"metrics": metrics, **settings}
    runner = trainer(epochs=EPOCHS, callbacks=[Stateful(), *callbacks], **settings)
    train = DataLoader(helpers.Noisy(8 * EPOCH_STEPS), 8, shuffle=True)
    return runner.fit(helpers.learner(**parts | (learner or {})), train, helpers.loader(12, 4))


def kept(result):
    """Return the weights of each checkpoint that the run has kept, by step."""
    with torch.random.fork_rng(devices=[]):
        checkpoints = rt.open_run(result.path).checkpoints
        return {
            checkpoint.step: rt.load_weights(model(), checkpoint).state_dict()
            for checkpoint in checkpoints
        }


def assert_same_end(result, uninterrupted, *, lossy=False):
    """Assert that weights, checkpoints, history and steps equal the uninterrupted run's.

    With `lossy`, one row may be partial, since a lost worker took its share of a metric's state.
    """
    helpers.assert_same_bits(result.model, uninterrupted.model)
    helpers.assert_same_bits(kept(result), kept(uninterrupted))
    assert (result.status, result.best_epoch) == (uninterrupted.status, uninterrupted.best_epoch)
    assert rt.open_run(result.path).history == result.history
    assert sum("partial" in row for row in result.history) <= lossy
    assert {name for row in result.history for name in row.get("partial", ())} <= {"train/mae"}
    completed = [
        {k: v for k, v in row.items() if k != "partial"}
        | {name: expected[name] for name in row.get("partial", ())}
        for row, expected in zip(result.history, uninterrupted.history, strict=True)
    ]
    assert completed == uninterrupted.history
    columns = ["step", "loss", "lr", "grad_norm"]
    steps = [
        rt.open_run(trained.path).steps().select(columns) for trained in (result, uninterrupted)
    ]
    assert steps[0].to_pylist() == steps[1].to_pylist()
