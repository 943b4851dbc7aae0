"""`context().state` follows its rank through resumes, faults and replays."""

from collections import defaultdict
from functools import partial

import fault_injection
import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from ray.train import ScalingConfig
from torch import nn

import raytrainer as rt


def model():
    return nn.ModuleDict({"cell": nn.GRUCell(4, 3), "head": nn.Linear(3, 2)})


def carry(model, batch, state):
    """It leaves a tensor with a graph in the state, and changes another in place."""
    hidden = state.get("hidden")
    state["hidden"] = model.cell(batch[0], None if hidden is None else hidden.detach())
    calls = state.setdefault("calls", torch.zeros(())).add_(1)
    return F.mse_loss(model.head(state["hidden"]), batch[1]) * (1 + calls / 10)


def step(model, batch):
    context = rt.context()
    state = context.state.setdefault(context.split, {})
    if context.batch_index == 0:
        state.pop("hidden", None)
    return carry(model, batch, state)


def stream(shard):
    return list(helpers.loader(32, 4))[shard.rank * 4 :][:4]


TRAIN = rt.Shards(stream)
learner = partial(helpers.learner, model=model, step=step, batch_scope="local")


def plain_loop(workers, epochs=2):
    states = defaultdict(dict)

    def together(model, numbered):
        index, batches = numbered
        for state in states.values() if index == 0 else ():
            del state["hidden"]
        return sum(carry(model, each, states[n]) for n, each in enumerate(batches)) / workers

    streams = [stream(rt.Shard(rank, workers, 1)) for rank in range(workers)]
    steps = list(enumerate(zip(*streams, strict=True)))
    return helpers.plain_loop(steps, model=model, step=together, epochs=epochs)


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_a_hidden_state_is_the_plain_loops_through_a_resume(trainer, workers, strategy):
    own = {"epochs": 2, "workers": workers, "strategy": strategy}
    result = scenarios.resumed(trainer, learner(), TRAIN, stop=2, **own)
    helpers.assert_close(result.model, plain_loop(max(workers, 1)))


def test_a_lost_worker_sends_all_back_to_the_in_memory_replica(trainer, tmp_path):
    notes = helpers.Notes(tmp_path / "notes")

    class Noting(rt.Callback):
        def on_start(self, context):
            notes.add(context.step + 1)

    dying = learner(step=scenarios.dying(step, tmp_path / "died", step=8))
    recovery = rt.Recovery(spare_every=rt.Every(steps=2))
    result = trainer(epochs=2, workers=2, recovery=recovery, callbacks=[Noting()]).fit(dying, TRAIN)
    helpers.assert_close(result.model, plain_loop(2))
    assert notes.rows() == [(1,), (1,), (7,), (7,)]


def test_a_state_that_only_the_lost_worker_had_is_not_forgotten(trainer, tmp_path):
    def counting(model, batch):
        if (context := rt.context()).rank == 1:
            context.state["calls"] = context.state.get("calls", 0) + 1
            assert context.state["calls"] == context.step
        return helpers.mse(model, batch)

    dying = helpers.learner(step=scenarios.dying(counting, tmp_path / "died", step=3))
    result = trainer(workers=2).fit(dying, helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))


def test_a_preempted_worker_hands_its_state_over(trainer, tmp_path):
    blow = fault_injection.Strike(
        tmp_path / "struck", fault_injection.preempt, "on_step_end", step=2, rank=0
    )
    own = trainer(epochs=2, workers=2, checkpoints=None, callbacks=[blow])
    helpers.assert_close(own.fit(learner(), TRAIN).model, plain_loop(2))


@pytest.mark.parametrize("place", ["train", "valid", "hook"])
def test_what_is_broken_off_is_taken_back(trainer, place):
    armed = []

    def strike(where):
        if where == place and rt.context().batch_index == 2 and armed:
            raise RuntimeError(armed.pop())

    def struck(model, batch):
        loss = step(model, batch)
        strike(rt.context().split)
        return loss

    class Doubling(rt.Callback):
        def on_step_end(self, context):
            context.state["train"]["calls"] *= 1.1
            strike("hook")

    def fit(name):
        own = trainer(name=name, epochs=2, callbacks=[Doubling()])
        return own.fit(learner(step=struck), TRAIN, TRAIN)

    whole = fit("whole")
    armed.append("once")
    with pytest.raises(rt.TrainingError, match="once"):
        fit("broken")
    resumed = fit("broken")
    helpers.assert_same_bits(resumed.model, whole.model)
    assert resumed.history == whole.history


@pytest.mark.parametrize("outcome", ["redone", "left out", "nan"])
def test_a_step_counts_once_unless_its_loss_is_not_finite(trainer, outcome):
    seen, short = [], [True]

    def counting(model, batch):
        context, loss = rt.context(), helpers.mse(model, batch).loss
        context.state.setdefault("steps", []).append(context.step)
        if context.step != 2:
            return loss
        if outcome == "redone" and short and short.pop():
            raise torch.OutOfMemoryError
        return {"left out": None, "nan": loss * torch.nan}.get(outcome, loss)

    look = helpers.At(3, lambda context: seen.extend(context.state["steps"]))
    own = helpers.learner(step=counting, micro_batch_size="auto", batch_scope="local")
    trainer(callbacks=[look]).fit(own, helpers.loader())
    halves = [1, 2, 2, 3, 3]
    assert seen == {"redone": halves, "left out": [1, 2, 3], "nan": [1, 3]}[outcome]


class Counting(rt.Callback):
    def __init__(self, notes):
        self.notes = notes

    def on_start(self, context):
        context.state = {"steps": 0}

    def on_step_end(self, context):
        context.state["steps"] += 1
        if context.rank == 0:
            self.notes.add(context.state["steps"])


def test_the_worker_count_may_change_only_at_an_epochs_end(trainer, tmp_path):
    notes = helpers.Notes(tmp_path / "notes")

    def fit(*callbacks, **settings):
        own = trainer(name="r", callbacks=[Counting(notes), *callbacks], **settings)
        return own.fit(helpers.learner(), helpers.loader())

    fit(helpers.stop_at(2))
    with pytest.raises(rt.ConfigError, match=r"context\(\).state for each of 1. Finish the epoch"):
        fit(workers=2)
    assert fit().warnings == []
    (warning,) = fit(workers=2, epochs=2).warnings
    assert "from 1 to 2" in warning
    assert notes.rows() == [(1,), (2,), (3,)] * 2


@pytest.mark.parametrize(
    "blow", [fault_injection.kill, pytest.param(fault_injection.preempt, marks=pytest.mark.slow)]
)
def test_an_elastic_run_that_shrinks_keeps_a_state_that_all_ranks_had(trainer, tmp_path, blow):
    notes = helpers.Notes(tmp_path / "notes")
    blow = fault_injection.Strike(tmp_path / "struck", blow, "on_step_end", step=2, rank=1)
    result = trainer(
        workers=ScalingConfig(num_workers=(1, 2)),
        recovery=rt.Recovery(spare_every=rt.Every(steps=1)),
        callbacks=[Counting(notes), blow],
    ).fit(helpers.learner(), helpers.loader(48))
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(48)))
    assert (notes.rows()[-1], result.warnings) == ((6,), [])


@pytest.mark.parametrize("alike", [True, False])
def test_at_an_epochs_end_too_and_in_a_replay(trainer, tmp_path, alike):
    notes = helpers.Notes(tmp_path / "notes")

    def annealed(model, batch):
        context = rt.context()
        context.state["rank"] = 0 if alike else context.rank
        return helpers.mse(model, batch).loss / (1 + context.state.get("steps", 0))

    for epochs, workers in ((1, 2), (2, 0)):
        own = trainer(name="r", epochs=epochs, workers=workers, callbacks=[Counting(notes)])
        result = own.fit(helpers.learner(step=annealed), helpers.loader())
    assert notes.rows()[3:] == ([(4,), (5,), (6,)] if alike else [(1,), (2,), (3,)])
    assert ["from 2 to 1" in warning for warning in result.warnings] == [True] * (not alike)
    assert own.replay(helpers.learner(step=annealed), helpers.loader(), 5).warnings == []


def test_a_replay_gives_each_rank_its_own(trainer):
    class Forgetting(rt.Callback):
        def on_epoch_end(self, context):
            context.state.clear()

    own = {"name": "r", "epochs": 2, "workers": 2, "callbacks": [Forgetting()]}
    own["checkpoints"] = rt.Checkpoints(every=rt.Every(steps=3), keep=(lambda found: found,))
    trainer(**own).fit(learner(), TRAIN)
    for number in (3, 6):
        replay = trainer(**own).replay(learner(), TRAIN, number)
        assert replay.warnings == []
        assert replay.loss == replay.run() == replay.run() == pytest.approx(replay.recorded_loss)


def test_what_a_checkpoint_cannot_hold_is_refused_at_once(trainer):
    steps = []

    def keeping(model, batch):
        rt.context().state["thing"] = object()
        steps.append(rt.context().step)
        return helpers.mse(model, batch)

    with pytest.raises(rt.ConfigError, match=r"context\(\).state\['thing'\] is a object"):
        trainer().fit(helpers.learner(step=keeping), helpers.loader(80))
    assert max(steps) == 2


def test_each_microbatch_knows_its_batchs_index(trainer):
    seen = defaultdict(set)
    inputs = helpers.regression().tensors[0][:, 0].tolist()

    def noting(model, batch):
        own = inputs.index(batch[0][0, 0].item()) // 4
        seen[rt.context().split].add((own, rt.context().batch_index))
        return helpers.mse(model, batch)

    own = helpers.learner(step=noting, grad_accumulation=2, micro_batch_size=2, batch_scope="local")
    scenarios.resumed(trainer, own, helpers.loader(22, 4), helpers.loader(22, 4), stop=1, epochs=2)
    assert seen["train"] == seen["valid"] == {(index, index) for index in range(6)}
