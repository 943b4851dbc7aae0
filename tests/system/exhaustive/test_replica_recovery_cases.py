"""Recovery from in-memory replicas in elastic runs, during a save, and where there is no replica.

The oracle is the same run without the fault, or a plain loop where the number of workers changes.
The representative cases are in tests/unit/checkpoint/test_replica_recovery.py.
"""

import threading

import block_models
import fault_injection
import helpers
import pytest
import recovery_checks
from ray.train import ScalingConfig
from recovery_checks import ALL_STEPS, FREQUENT_REPLICAS, fault_after_step, fit_recording_steps

import raytrainer as rt
from raytrainer.utils import machine


def test_lost_main_worker_costs_the_steps_since_the_replica(trainer, tmp_path):
    recovery_checks.check_rollback_to_replica(trainer, tmp_path, "main", rank=0)


class SlowReplacement(rt.Callback):
    """Keeps a replacement worker from loading its job until `release_marker` exists."""

    def __init__(self, folder, release_marker):
        self.started_threads, self.release_marker = helpers.Notes(folder / "ids"), release_marker

    def on_start(self, context):
        self.started_threads.add(threading.get_ident())

    def __setstate__(self, state):
        vars(self).update(state)
        started = self.started_threads.rows()
        if started and (threading.get_ident(),) not in started:  # Survivors reload the job too.
            helpers.wait_until(self.release_marker.exists)


def test_elastic_fsdp_run_shrinks_and_survives_a_second_kill(trainer, tmp_path):
    steps, data = block_models.Steps(tmp_path / "steps"), helpers.loader()
    kills = fault_after_step(tmp_path, 6, 1), fault_after_step(tmp_path, 7, 0)
    slow_start = SlowReplacement(tmp_path, tmp_path / "fault-7-0")
    result = trainer(
        epochs=4,
        workers=ScalingConfig(num_workers=(1, 3)),
        strategy="fsdp",
        recovery=FREQUENT_REPLICAS,
        checkpoints=None,
        callbacks=[steps, *kills, slow_start],
    ).fit(block_models.learner(), data)
    assert steps.notes.rows()[5:7] == [(6, 3), (5, 2)]
    assert steps.done() == [*ALL_STEPS[:6], 5, 6, 7, *ALL_STEPS[5:]]
    helpers.assert_close(result.model, block_models.plain_loop(data, epochs=4), 2e-5)


def test_preemption_costs_no_step_even_without_replicas(trainer, tmp_path):
    settings = {"workers": 2, "strategy": "fsdp", "checkpoints": None}
    preempt = fault_after_step(tmp_path, 5, 1, fault_injection.preempt)
    recovery = rt.Recovery(spare_every=None)
    result, steps = fit_recording_steps(trainer, tmp_path, preempt, recovery=recovery, **settings)
    assert steps == ALL_STEPS
    fault_injection.assert_same_end(result, recovery_checks.reference_run(trainer, **settings))


def test_without_memory_for_a_replica_the_run_warns_and_uses_a_checkpoint(
    trainer, tmp_path, monkeypatch
):
    memory_full, free_memory = tmp_path / "memory-full", machine.free_memory
    monkeypatch.setattr(
        machine, "free_memory", lambda: 0 if memory_full.exists() else free_memory()
    )
    callbacks = [
        helpers.At(4, lambda _: memory_full.touch()),
        helpers.At(5, lambda _: memory_full.unlink(missing_ok=True)),
        fault_after_step(tmp_path, 5, 1),
    ]
    settings, events = {"workers": 2, "strategy": "zero1"}, helpers.Events()
    _, steps = fit_recording_steps(trainer, tmp_path, *callbacks, progress=events, **settings)
    assert steps[:5] == ALL_STEPS[:5]
    assert steps[5] < 5
    assert any("An in-memory replica would take" in getattr(event, "text", "") for event in events)


@pytest.mark.parametrize(("call", "rank"), [("staging", 1), ("shard write", 0)])
def test_kill_in_a_sharded_save(trainer, tmp_path, call, rank):
    """tests/system/faults has the other calls of `SHARDED_CALLS`."""
    recovery_checks.check_kill_in_sharded_call(trainer, tmp_path, call, rank)
