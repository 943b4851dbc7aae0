"""A recurrent model that keeps its hidden state in `context().state`, and its plain loop."""

import itertools
from collections import defaultdict
from functools import partial

import fault_injection
import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from ray.train import ScalingConfig
from thread_backend import ThreadActor
from thread_processes import current_process
from torch import nn

import raytrainer as rt


def model():
    """Return a GRU cell and its head."""
    return nn.ModuleDict({"cell": nn.GRUCell(4, 3), "head": nn.Linear(3, 2)})


def carry(model, batch, state):
    """Return the loss. Leave a tensor with a graph in the state, and change another in place."""
    hidden = state.get("hidden")
    state["hidden"] = model.cell(batch[0], None if hidden is None else hidden.detach())
    calls = state.setdefault("calls", torch.zeros(())).add_(1)
    return F.mse_loss(model.head(state["hidden"]), batch[1]) * (1 + calls / 10)


def step(model, batch):
    """Carry each split's hidden state from batch to batch within an epoch."""
    context = rt.context()
    state = context.state.setdefault(context.split, {})
    if context.batch_index == 0:
        state.pop("hidden", None)
    return carry(model, batch, state)


def stream(shard):
    """Return a rank's four batches."""
    return list(helpers.loader(32, 4))[shard.rank * 4 :][:4]


TRAIN = rt.Shards(stream)
learner = partial(helpers.learner, model=model, step=step, batch_scope="local")


def plain_loop(workers, epochs=2):
    """Return the model that a plain loop trains with one state for each of the `workers`."""
    states = defaultdict(dict)

    def mean_over_ranks(model, numbered):
        index, batches = numbered
        for state in states.values() if index == 0 else ():
            del state["hidden"]
        return sum(carry(model, batch, states[n]) for n, batch in enumerate(batches)) / workers

    streams = [stream(rt.Shard(rank, workers, 1)) for rank in range(workers)]
    steps = list(enumerate(zip(*streams, strict=True)))
    return helpers.plain_loop(steps, model=model, step=mean_over_ranks, epochs=epochs)


def assert_hidden_state_resumes(trainer, workers, strategy):
    """Stop within an epoch and resume, to the weights of the plain loop."""
    settings = {"epochs": 2, "workers": workers, "strategy": strategy}
    result = scenarios.resumed(trainer, learner(), TRAIN, stop=2, **settings)
    helpers.assert_close(result.model, plain_loop(max(workers, 1)))


def assert_failed_changes_are_rolled_back(trainer, place):
    """Fail once in `place` after a change to the state, and resume as if unbroken."""
    armed = []

    def maybe_fail(where):
        if where == place and rt.context().batch_index == 2 and armed:
            raise RuntimeError(armed.pop())

    def failing_step(model, batch):
        loss = step(model, batch)
        maybe_fail(rt.context().split)
        return loss

    class Doubling(rt.Callback):
        def on_step_end(self, context):
            context.state["train"]["calls"] *= 1.1
            maybe_fail("hook")

    def fit(name):
        run_trainer = trainer(name=name, epochs=2, callbacks=[Doubling()])
        return run_trainer.fit(learner(step=failing_step), TRAIN, TRAIN)

    unbroken = fit("unbroken")
    armed.append("once")
    with pytest.raises(rt.TrainingError, match="once"):
        fit("broken")
    resumed = fit("broken")
    helpers.assert_same_bits(resumed.model, unbroken.model)
    assert resumed.history == unbroken.history


class Counting(rt.Callback):
    """Counts the steps in each rank's state, and records rank 0's count."""

    def __init__(self, notes):
        self.notes = notes

    def on_start(self, context):
        context.state = {"steps": 0}

    def on_step_end(self, context):
        context.state["steps"] += 1
        if context.rank == 0:
            self.notes.add(context.state["steps"])


def assert_elastic_run_keeps_a_common_state(
    trainer, tmp_path, monkeypatch, workers, is_replaced, fault
):
    """Lose rank 1 of an elastic run, and assert that the count in the state goes on.

    A run that is down to one rank must not grow here, since one rank shares no state.
    """

    def serve_unless_replacement(actor):
        if next(started) >= workers:
            current_process().wait(lambda: False)
        serve(actor)

    started, serve = itertools.count(), ThreadActor._serve
    if not is_replaced:
        monkeypatch.setattr(ThreadActor, "_serve", serve_unless_replacement)
    notes = helpers.Notes(tmp_path / "notes")
    strike = fault_injection.Strike(tmp_path / "struck", fault, "on_step_end", step=2, rank=1)
    result = trainer(
        workers=ScalingConfig(num_workers=(workers - 1, workers)),
        recovery=rt.Recovery(spare_every=rt.Every(steps=1)),
        callbacks=[Counting(notes), strike],
    ).fit(helpers.learner(), helpers.loader(48))
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(48)))
    assert (notes.rows()[-1], result.warnings) == ((6,), [])
