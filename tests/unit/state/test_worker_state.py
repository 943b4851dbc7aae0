"""Tests that `context().state` follows its rank through resumes, faults and replays.

The oracle is a plain loop that keeps one state for each rank.
"""

from collections import defaultdict

import fault_injection
import helpers
import pytest
import scenarios
import torch
from cases.worker_state import (
    TRAIN,
    Counting,
    assert_elastic_run_keeps_a_common_state,
    assert_failed_changes_are_rolled_back,
    assert_hidden_state_resumes,
    learner,
    plain_loop,
    step,
)

import raytrainer as rt


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (2, "ddp")])
def test_hidden_state_matches_the_plain_loop_through_a_resume(trainer, workers, strategy):
    assert_hidden_state_resumes(trainer, workers, strategy)


def test_lost_worker_rolls_all_ranks_back_to_the_in_memory_replica(trainer, tmp_path):
    notes = helpers.Notes(tmp_path / "notes")

    class RecordsStart(rt.Callback):
        def on_start(self, context):
            notes.add(context.step + 1)

    dying = learner(step=scenarios.dying(step, tmp_path / "died", step=8))
    recovery = rt.Recovery(spare_every=rt.Every(steps=2))
    result = trainer(epochs=2, workers=2, recovery=recovery, callbacks=[RecordsStart()]).fit(
        dying, TRAIN
    )
    helpers.assert_close(result.model, plain_loop(2))
    assert notes.rows() == [(1,), (1,), (7,), (7,)]


def test_state_that_only_the_lost_worker_had_is_recovered(trainer, tmp_path):
    def counting(model, batch):
        if (context := rt.context()).rank == 1:
            context.state["calls"] = context.state.get("calls", 0) + 1
            assert context.state["calls"] == context.step
        return helpers.mse(model, batch)

    dying = helpers.learner(step=scenarios.dying(counting, tmp_path / "died", step=3))
    result = trainer(workers=2).fit(dying, helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))


def test_preempted_worker_hands_its_state_over(trainer, tmp_path):
    strike = fault_injection.Strike(
        tmp_path / "struck", fault_injection.preempt, "on_step_end", step=2, rank=0
    )
    run_trainer = trainer(epochs=2, workers=2, checkpoints=None, callbacks=[strike])
    helpers.assert_close(run_trainer.fit(learner(), TRAIN).model, plain_loop(2))


@pytest.mark.parametrize("place", ["train"])
def test_state_changes_of_failed_code_are_rolled_back(trainer, place):
    assert_failed_changes_are_rolled_back(trainer, place)


@pytest.mark.parametrize("outcome", ["redone", "left out", "nan"])
def test_step_counts_once_unless_its_loss_is_not_finite(trainer, outcome):
    seen, out_of_memory = [], [True]

    def counting(model, batch):
        context, loss = rt.context(), helpers.mse(model, batch).loss
        context.state.setdefault("steps", []).append(context.step)
        if context.step != 2:
            return loss
        if outcome == "redone" and out_of_memory and out_of_memory.pop():
            raise torch.OutOfMemoryError
        return {"left out": None, "nan": loss * torch.nan}.get(outcome, loss)

    record_steps = helpers.At(3, lambda context: seen.extend(context.state["steps"]))
    counting_learner = helpers.learner(step=counting, micro_batch_size="auto", batch_scope="local")
    trainer(callbacks=[record_steps]).fit(counting_learner, helpers.loader())
    halves = [1, 2, 2, 3, 3]
    assert seen == {"redone": halves, "left out": [1, 2, 3], "nan": [1, 3]}[outcome]


def test_worker_count_may_change_only_at_the_end_of_an_epoch(trainer, tmp_path):
    notes = helpers.Notes(tmp_path / "notes")

    def fit(*callbacks, **settings):
        run_trainer = trainer(name="r", callbacks=[Counting(notes), *callbacks], **settings)
        return run_trainer.fit(helpers.learner(), helpers.loader())

    fit(helpers.stop_at(2))
    with pytest.raises(rt.ConfigError, match=r"context\(\).state for each of 1. Finish the epoch"):
        fit(workers=2)
    assert fit().warnings == []
    (warning,) = fit(workers=2, epochs=2).warnings
    assert "from 1 to 2" in warning
    assert notes.rows() == [(1,), (2,), (3,)] * 2


@pytest.mark.parametrize("fault", [fault_injection.kill, fault_injection.preempt])
@pytest.mark.parametrize(("workers", "is_replaced"), [(2, False)])
def test_elastic_run_keeps_a_state_that_all_ranks_share(
    trainer, tmp_path, monkeypatch, workers, is_replaced, fault
):
    assert_elastic_run_keeps_a_common_state(
        trainer, tmp_path, monkeypatch, workers, is_replaced, fault
    )


def test_replay_gives_each_rank_its_own_state(trainer):
    class Forgetting(rt.Callback):
        def on_epoch_end(self, context):
            context.state.clear()

    settings = {"name": "r", "epochs": 2, "workers": 2, "callbacks": [Forgetting()]}
    settings["checkpoints"] = rt.Checkpoints(
        every=rt.Every(steps=3), keep=(lambda checkpoints: checkpoints,)
    )
    trainer(**settings).fit(learner(), TRAIN)
    for number in (3, 6):
        replay = trainer(**settings).replay(learner(), TRAIN, number)
        assert replay.warnings == []
        assert replay.loss == replay.run() == replay.run() == pytest.approx(replay.recorded_loss)


def test_unsavable_state_is_refused_at_once(trainer):
    steps = []

    def keeping(model, batch):
        rt.context().state["thing"] = object()
        steps.append(rt.context().step)
        return helpers.mse(model, batch)

    with pytest.raises(rt.ConfigError, match=r"context\(\).state\['thing'\] is a object"):
        trainer().fit(helpers.learner(step=keeping), helpers.loader(80))
    assert max(steps) == 2


def test_each_microbatch_knows_the_index_of_its_batch(trainer):
    seen = defaultdict(set)
    inputs = helpers.regression().tensors[0][:, 0].tolist()

    def recording_step(model, batch):
        batch_number = inputs.index(batch[0][0, 0].item()) // 4
        seen[rt.context().split].add((batch_number, rt.context().batch_index))
        return helpers.mse(model, batch)

    recording_learner = helpers.learner(
        step=recording_step, grad_accumulation=2, micro_batch_size=2, batch_scope="local"
    )
    scenarios.resumed(
        trainer, recording_learner, helpers.loader(22, 4), helpers.loader(22, 4), stop=1, epochs=2
    )
    assert seen["train"] == seen["valid"] == {(index, index) for index in range(6)}
