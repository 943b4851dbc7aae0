"""Scenarios in which workers are lost, each checked against the same run without the fault.

tests/unit and tests/system/exhaustive run them with workers on threads, and tests/system/faults
runs a few of each kind with real processes.
"""

import itertools
import os
import signal
import time
from typing import NamedTuple

import block_models
import fault_injection
import helpers
from fault_injection import BEST, Strike
from ray.train import ScalingConfig
from torch.utils.data import DataLoader

import raytrainer as rt

STEPS = 12  # The length of both `fault_injection.fit` and `deterministic_fit`.
ALL_STEPS = list(range(1, STEPS + 1))
FREQUENT_REPLICAS = rt.Recovery(spare_every=rt.Every(steps=4))

WRITE = "raytrainer.checkpoint.store:CheckpointStore.write"
_GATHER = "raytrainer.state.distributed_state:DistributedState.gather_state_dict"
_UPDATE = "raytrainer.optim.ema:MovingAverage.update"
_PRUNE = "raytrainer.checkpoint.pruning.remove_checkpoint"
_NEW_GENERATION = "raytrainer.runtime.worker_fit:FitSession.run"
SHARDED_CALLS = {
    "staging": "raytrainer.checkpoint.staging:StagingBuffers.put",
    "replica fetch": "raytrainer.checkpoint.staging:StagingBuffers.fetch",
    "shard write": "raytrainer.checkpoint.shard_writer:ShardWriter._write_files",
    "reduce-scatter": (
        "raytrainer.distributed.torch_process_group:TorchProcessGroup.start_reduce_scatter"
    ),
}


class KillPoint(NamedTuple):
    """Says which rank is killed, and where: in a hook, or in the first `call` after that hook."""

    hook: str
    rank: int
    call: str | None = None
    step: int = BEST
    loses_train_metrics: bool = False  # The rank holds metric state that has not been reduced.


KILL_POINTS = {
    "on_step_end": KillPoint("on_step_end", 1, loses_train_metrics=True),
    "update": KillPoint("on_step_end", 0, _UPDATE, BEST - 1, loses_train_metrics=True),
    "on_validation_end": KillPoint("on_validation_end", 1),
    "on_epoch_end": KillPoint("on_epoch_end", 0),
    "control sync": KillPoint("on_epoch_end", 0, "raytrainer.train.control_sync.ask_coordinator"),
    "before save": KillPoint("on_epoch_end", 1, "raytrainer:Training.save"),
    "state gathering": KillPoint("on_epoch_end", 0, _GATHER),
    "write": KillPoint("on_epoch_end", 0, WRITE),
    "last write": KillPoint("on_epoch_end", 0, WRITE, STEPS),
    "last pruning": KillPoint("on_epoch_end", 0, _PRUNE, STEPS),
}

# Each list is half of the combinations with "ddp" and "zero1". `other_strategy` gives the rest.
KILL_CASES = list(zip(KILL_POINTS, itertools.cycle(["ddp", "zero1"])))
SECOND_KILL_CASES = [
    ("survivor", fault_injection.kill, "zero1"),
    ("survivor", fault_injection.preempt, "ddp"),
    ("replacement", fault_injection.kill, "ddp"),
    ("replacement", fault_injection.preempt, "zero1"),
]

_references = {}


def other_strategy(cases):
    """Return the cases with "ddp" and "zero1" swapped."""
    return [(*rest, "zero1" if strategy == "ddp" else "ddp") for *rest, strategy in cases]


def reference_run(trainer, fit=fault_injection.fit, **settings):
    """Return the result of `fit(trainer, **settings)` without faults, computed once per session."""
    key = fit, repr(sorted(settings.items()))
    if key not in _references:
        # The settings stay alive, so that no other object gets an address that is in the key.
        _references[key] = fit(trainer, **settings), settings
    return _references[key][0]


def kill_at_point(name, folder):
    """Return a callback that kills a worker once, at the point `name` of `KILL_POINTS`."""
    point = KILL_POINTS[name]

    def kill():
        if point.call == WRITE:
            time.sleep(0.5)  # Training gets as far ahead of the lost checkpoint as it can.
        fault_injection.kill()

    return Strike(
        folder / "fault", kill, point.hook, then=point.call, step=point.step, rank=point.rank
    )


def fault_after_step(folder, step, rank, fault=fault_injection.kill):
    """Return a callback that calls `fault` once, on one rank, at the end of a step."""
    return Strike(folder / f"fault-{step}", fault, "on_step_end", step=step, rank=rank)


def signalling_step(folder, step, rank, number=signal.SIGKILL, notes=None):
    """Return a step function in which a rank, or each rank if None, sends itself a signal once.

    `notes` gets the step and the pid for each microbatch.
    """

    def step_function(model, batch):
        context = rt.context()
        if notes:
            notes.add(context.step, os.getpid())
        is_due = context.step == step and rank in (None, context.rank)
        if is_due and helpers.once(folder / f"fault-{context.rank}"):
            os.kill(os.getpid(), number)
        return helpers.mse(model, batch)

    return step_function


def deterministic_fit(
    trainer, *, model=helpers.noisy_model, step=helpers.mse, valid_step=helpers.mse, **settings
):
    """Train with four microbatches per step, to the same bits on any number of workers."""
    learner = helpers.learner(
        model=model,
        optimizer=helpers.adamw,
        step=step,
        valid_step=valid_step,
        micro_batch_size=2,
    )
    train, valid = DataLoader(helpers.Noisy(32), 8, shuffle=True), helpers.loader(12, 4)
    return trainer(**{"epochs": 3, "deterministic": True, **settings}).fit(learner, train, valid)


def assert_matches_single_process(result, trainer):
    """Check a result of `deterministic_fit`, and its stored run, against one without workers."""
    expected = reference_run(trainer, deterministic_fit)
    helpers.assert_same_bits(result.model, expected.model)
    assert (result.status, result.history) == ("completed", expected.history)
    run = rt.open_run(result.path)
    assert run.history == expected.history
    assert run.steps()["step"].to_pylist() == ALL_STEPS


def fit_recording_steps(trainer, folder, *callbacks, **settings):
    """Train with frequent replicas. Return the result and each step that rank 0 has ended."""
    steps = block_models.Steps(folder / "steps")
    settings = {"recovery": FREQUENT_REPLICAS, **settings}
    return fault_injection.fit(trainer, steps, *callbacks, **settings), steps.done()


def check_kill_at_point(trainer, folder, point, strategy):
    """Kill a worker at a named point. The best and the last checkpoint must survive it."""
    events, settings = helpers.Events(), {"workers": 2, "strategy": strategy}
    settings["checkpoints"] = rt.Checkpoints(keep=[rt.KeepLast(1), rt.KeepBest()])
    result = fault_injection.fit(trainer, kill_at_point(point, folder), progress=events, **settings)
    assert "died" in events.of(rt.WorkersChanged)[0].reason
    lossy = KILL_POINTS[point].loses_train_metrics and strategy == "ddp"
    fault_injection.assert_same_end(result, reference_run(trainer, **settings), lossy=lossy)


def check_second_kill(trainer, folder, victim, first_fault, strategy):
    """Lose rank 1, then kill the "survivor" or the "replacement" as the next generation starts."""
    first = Strike(folder / "first", first_fault, "on_epoch_end", rank=1)

    def kill_replacement(context):
        if context.rank == 1 and context.step and helpers.once(folder / "second"):
            fault_injection.kill()

    if victim == "survivor":
        kill = fault_injection.kill
        second = Strike(folder / "second", kill, "on_validation_end", then=_NEW_GENERATION, rank=0)
    else:
        second = rt.Callback()
        second.on_start = kill_replacement
    events, settings = helpers.Events(), {"workers": 2, "strategy": strategy}
    result = fault_injection.fit(trainer, first, second, progress=events, **settings)
    assert len(events.of(rt.WorkersChanged)) == 2
    fault_injection.assert_same_end(result, reference_run(trainer, **settings))


def check_survivors_continue(trainer, folder, rank):
    """Kill one of three elastic workers. The others must repeat only the interrupted step."""
    notes, events = helpers.Notes(folder / "notes"), helpers.Events()
    result = deterministic_fit(
        trainer,
        step=signalling_step(folder, 6, rank, notes=notes),
        workers=ScalingConfig(num_workers=(1, 3)),
        checkpoints=None,
        progress=events,
    )
    assert_matches_single_process(result, trainer)
    change = events.of(rt.WorkersChanged)[0]
    assert (change.workers, f"Worker {rank} died" in change.reason) == (2, True)
    microbatch_steps = [step for step, _ in notes.rows()]
    assert [step for step in ALL_STEPS if microbatch_steps.count(step) > 4] == [6]


def check_elastic_regrowth(trainer, folder):
    """Kill one of two elastic workers. The run must shrink, and then take in the replacement."""

    class StopAtFullSize(rt.Callback):
        def on_step_end(self, context):
            if context.step > 3 and context.world_size == 2:
                context.stop("back at full size")

    events = helpers.Events()
    result = deterministic_fit(
        trainer,
        step=signalling_step(folder, 2, 1),
        workers=ScalingConfig(num_workers=(1, 2)),
        epochs=10**6,
        callbacks=[StopAtFullSize()],
        validate_every=rt.Every(epochs=10**6),
        checkpoints=None,
        progress=events,
    )
    assert [change.workers for change in events.of(rt.WorkersChanged)] == [1, 2]
    expected = deterministic_fit(trainer, epochs=None, max_steps=result.steps, checkpoints=None)
    helpers.assert_same_bits(result.model, expected.model)


def check_restore_from_checkpoint(trainer, folder, rank, strategy):
    """Kill a rank, or all if None, so that some state is left only in storage."""
    step = signalling_step(folder, 7, rank)
    result = deterministic_fit(trainer, step=step, workers=2, strategy=strategy)
    assert_matches_single_process(result, trainer)
    assert (folder / "fault-1").exists()


def check_preemption(trainer, folder):
    """Send SIGTERM to a worker that has optimizer shards. No microbatch may be repeated."""
    notes, events = helpers.Notes(folder / "notes"), helpers.Events()
    result = deterministic_fit(
        trainer,
        step=signalling_step(folder, 5, 1, signal.SIGTERM, notes),
        workers=ScalingConfig(num_workers=(1, 2)),
        strategy="zero1",
        checkpoints=None,
        progress=events,
    )
    assert_matches_single_process(result, trainer)
    assert events.of(rt.WorkersChanged)[0].reason == "Worker 1 was asked to leave"
    assert len(notes.rows()) == 4 * STEPS


def check_rollback_to_replica(trainer, folder, strategy, rank):
    """Kill a rank after step 7, without checkpoints. The run must go on from step 4's replica."""
    settings = {"workers": 2, "strategy": strategy, "checkpoints": None}
    kill = fault_after_step(folder, 7, rank)
    result, steps = fit_recording_steps(trainer, folder, kill, **settings)
    assert steps == ALL_STEPS[:7] + ALL_STEPS[4:]
    fault_injection.assert_same_end(result, reference_run(trainer, **settings))


def check_kill_in_sharded_call(trainer, folder, call, rank):
    """Kill an FSDP rank in one of `SHARDED_CALLS`. No step before the last replica may repeat."""
    settings = {"workers": 2, "strategy": "fsdp"}
    kill = Strike(
        folder / "fault", fault_injection.kill, "on_epoch_end", then=SHARDED_CALLS[call], rank=rank
    )
    result, steps = fit_recording_steps(trainer, folder, kill, **settings)
    assert (folder / f"fault-{rank}").exists()
    assert steps.count(BEST - 2) == 1
    fault_injection.assert_same_end(result, reference_run(trainer, **settings))


def check_kill_in_predict(trainer, folder):
    """Kill a worker while predictions go to Parquet. Each must be written exactly once."""
    import pyarrow.parquet as pq

    def step(model, batch):
        if 30 in batch and helpers.once(folder / "fault"):
            fault_injection.kill()
        return model(batch[:, None].float().expand(-1, 4))

    predictor, learner = (
        trainer(workers=2, strategy="fsdp"),
        block_models.learner(predict_step=step),
    )
    data = DataLoader(range(40), 4)
    table = pq.read_table(predictor.predict(learner, data, output=folder / "out")).sort_by("index")
    assert (folder / "fault").exists()
    assert table.to_pydict() == {
        "index": list(range(40)),
        "preds": predictor.predict(learner, data).tolist(),
    }
