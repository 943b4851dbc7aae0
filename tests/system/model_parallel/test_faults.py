"""Kills, preemptions and errors on one context or tensor peer."""

import itertools
from unittest import mock

import fault_injection
import helpers
import pytest
import split_language_models as lm
import torch
from fault_injection import Strike, kill, preempt

import raytrainer as rt

LAYOUTS = {
    "context": lm.layout(2, context=2),
    "tensor": lm.layout(2, tensor=2),
    "context-ddp": lm.layout(4, context=2),
    "tensor-fsdp": lm.layout(4, tensor=2, strategy="fsdp"),
    "both-fsdp": lm.layout(4, 2, 2, "fsdp"),
}
_AXIS = "raytrainer.distributed.peer_collectives:PeerAxis"
# Each is a fault, the hook after which it strikes, and the call in which it does so.
FAULTS = {
    "between steps": (kill, "on_step_end", None),
    "forward": (kill, "on_step_end", f"{_AXIS}.note_collective"),
    "backward": (
        kill,
        "on_step_end",
        "raytrainer.distributed.peer_collectives.refuse_double_backward",
    ),
    "status": (kill, "on_step_end", "raytrainer.distributed.peer_sync:PeerSync.all_reduce_status"),
    "update": (kill, "on_step_end", "raytrainer.distributed.data_parallel:DataParallel.update"),
    "validation": (kill, "on_validation_start", f"{_AXIS}.all_gather"),
    "after validation": (kill, "on_validation_end", None),
    "save": (kill, "on_epoch_end", "raytrainer.state.checkpoint_schema.encode"),
    "preemption": (preempt, "on_step_end", None),
    "preemption in validation": (preempt, "on_validation_start", None),
}
CASES = list(enumerate(itertools.product(LAYOUTS, FAULTS)))
_uninterrupted = {}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2)


def fit(trainer, layout, *callbacks, name=None, **overrides):
    """Train for two epochs of three steps, with dropout and an EMA."""
    model = lambda: lm.build("mistral", attention_dropout=0.1)  # noqa: E731
    learner = lm.learner(model, **{"optimizer": adamw, "ema": 0.9, "clip_norm": 1.0} | overrides)
    runner = trainer(**LAYOUTS[layout], name=name, epochs=2, callbacks=list(callbacks))
    return runner.fit(learner, lm.loader("packed"), lm.loader(samples=3, seed=1))


def assert_ends_as_uninterrupted(result, trainer, layout):
    if layout not in _uninterrupted:
        unbroken = fit(trainer, layout)
        _uninterrupted[layout] = unbroken.model.state_dict(), unbroken.history
    weights, history = _uninterrupted[layout]
    helpers.assert_same_bits(result.model, weights)
    assert result.history == history


@pytest.mark.parametrize(("number", "case"), CASES, ids=["-".join(case) for _, case in CASES])
def test_run_ends_as_the_unbroken_one(trainer, tmp_path, number, case):
    layout, (fault, hook, call) = case[0], FAULTS[case[1]]
    rank, step = number % LAYOUTS[layout]["workers"], 4 if hook == "on_step_end" else 3
    strike = Strike(tmp_path / "fault", fault, hook, then=call, step=step, rank=rank)
    result = fit(trainer, layout, strike)
    assert (tmp_path / f"fault-{rank}").exists()
    assert_ends_as_uninterrupted(result, trainer, layout)


def failing_step(marker, place, error, step=5, split="train"):
    """Return a step function that raises once on the last rank, at `place` in the second layer."""

    def raise_once(*_):
        context = rt.context()
        is_due = (context.step, context.split, context.rank) == (step, split, 1)
        if is_due and not context.is_trial and helpers.once(marker):
            raise error

    def step_function(model, batch):
        def normalize(inputs):
            if place == "forward":
                raise_once()
            elif place == "backward" and inputs.requires_grad:
                inputs.register_hook(raise_once)
            return type(norm).forward(norm, inputs)

        if place == "before":
            raise_once()
        norm = model.model.layers[1].input_layernorm
        with mock.patch.object(norm, "forward", normalize):
            output = rt.transformers_step(model, batch)
        if place == "after":
            raise_once()
        return output

    return step_function


@pytest.mark.parametrize("layout", ["context-ddp", "tensor", "tensor-fsdp", "both-fsdp"])
@pytest.mark.parametrize("place", ["before", "forward", "after", "backward"])
def test_error_on_one_peer_is_raised_and_loses_no_step(trainer, tmp_path, layout, place):
    step = failing_step(tmp_path / "fault", place, ValueError("only here"))
    with pytest.raises(rt.TrainingError, match=r"(?s)Worker 1 .*only here.*of step 4 stands"):
        fit(trainer, layout, name="run", step=step)
    assert_ends_as_uninterrupted(fit(trainer, layout, name="run", step=step), trainer, layout)


@pytest.mark.parametrize("layout", ["context-ddp", "both-fsdp"])
def test_error_in_validation_or_a_hook_on_one_peer_is_raised(trainer, tmp_path, layout):
    step = failing_step(tmp_path / "fault", "forward", ValueError("only here"), 3, "valid")
    with pytest.raises(rt.TrainingError, match=r"Worker 1 failed in validation.*only here"):
        fit(trainer, layout, name="run", step=step)
    strike = Strike(tmp_path / "hook", fault_injection.fail, "on_step_end", step=4, rank=3)
    with pytest.raises(rt.TrainingError, match=r"Worker 3 .*the first time"):
        fit(trainer, layout, strike, name="run", step=step)
    assert_ends_as_uninterrupted(
        fit(trainer, layout, strike, name="run", step=step), trainer, layout
    )


@pytest.mark.parametrize("layout", ["context", "both-fsdp"])
@pytest.mark.parametrize("split", ["train", "valid"])
def test_out_of_memory_on_one_peer_shrinks_the_microbatches(trainer, tmp_path, layout, split):
    step = failing_step(tmp_path / "fault", "forward", torch.OutOfMemoryError(), 3, split)
    learner = lm.learner(step=step, micro_batch_size="auto")
    train, valid = lm.loader(samples=9), lm.loader(seed=1)
    result = trainer(**LAYOUTS[layout]).fit(learner, train, valid)
    assert (tmp_path / "fault").exists()
    helpers.assert_close(result.model, expected := lm.plain_loop("llama", train), 2e-5)
    assert result.metrics["valid/loss"] == pytest.approx(lm.mean_loss(expected, valid), rel=1e-5)


@pytest.mark.parametrize("layout", ["context-ddp", "tensor-fsdp"])
def test_stop_on_one_peer_stops_all(trainer, layout):
    stop = helpers.At(2, lambda context: context.stop("asked"), rank=1)
    assert fit(trainer, layout, stop, name="run").steps == 2
    assert_ends_as_uninterrupted(fit(trainer, layout, stop, name="run"), trainer, layout)


@pytest.mark.parametrize("error", [ValueError("only here"), torch.OutOfMemoryError()], ids=repr)
def test_error_on_one_peer_is_not_lost_in_the_loss_probe(trainer, tmp_path, error):
    """The probe expects some of its trials to fail, but only on all peers alike."""

    def step(model, batch):
        context = rt.context()
        if context.is_trial and context.rank == 1:
            is_later_trial = not helpers.once(tmp_path / "first trial")
            if is_later_trial and helpers.once(tmp_path / "fault"):
                raise error
        return rt.transformers_step(model, batch)

    runner, train = trainer(**LAYOUTS["context-ddp"]), lm.loader(samples=8, batch_size=4)
    learner = lm.learner(step=step, micro_batch_size="auto")
    if isinstance(error, ValueError):
        with pytest.raises(rt.TrainingError, match=r"Worker 1 .*only here"):
            runner.fit(learner, train)
    else:
        helpers.assert_close(runner.fit(learner, train).model, lm.plain_loop("llama", train), 2e-5)
    assert (tmp_path / "fault").exists()


def calls_twice_on_rank_1(model, batch):
    if rt.context().rank == 1 and rt.context().step == 3:
        lm.own_loss(model, batch)
    return lm.own_loss(model, batch)


def scales_by_rank(model, batch):
    return lm.own_loss(model, batch) * (1 + rt.context().rank % 2)


@pytest.mark.parametrize("layout", ["context", "tensor-fsdp"])
@pytest.mark.parametrize(
    ("step", "message"),
    [(calls_twice_on_rank_1, "different paths"), (scales_by_rank, "different losses")],
)
def test_peers_that_compute_different_things_are_refused(trainer, layout, step, message):
    with pytest.raises(rt.ConfigError, match=message):
        trainer(**LAYOUTS[layout]).fit(lm.learner(step=step), lm.loader())
