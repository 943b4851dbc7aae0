"""Freezes workers, and kills the coordinator and the metrics actor.

The oracle is the same deterministic run in a single process, which must be matched bit for bit.
"""

import math
import os
import signal
import threading
from pathlib import Path

import helpers
import psutil
import pytest
import ray
from ray.train import ScalingConfig
from recovery_checks import assert_matches_single_process, deterministic_fit, signalling_step

import raytrainer as rt
from raytrainer.runtime.ray.driver_client import DriverClient


def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def test_frozen_worker_is_reported_and_killed(trainer, tmp_path, caplog):
    notes = helpers.Notes(tmp_path / "notes")
    result = deterministic_fit(
        trainer,
        step=signalling_step(tmp_path, 6, 0, signal.SIGSTOP, notes),
        workers=ScalingConfig(num_workers=(1, 2)),
        recovery=rt.Recovery(stall_seconds=5),
    )
    assert_matches_single_process(result, trainer)
    assert "Worker 0 stalled: it has been silent" in caplog.text
    pids = {pid for step, pid in notes.rows() if step == 1}
    helpers.wait_until(lambda: sum(map(psutil.pid_exists, pids)) == 1)


def test_stuck_worker_is_reported_with_its_stack(trainer, tmp_path, caplog):
    def never_returns(model, batch):
        if (rt.context().step, rt.context().rank) == (6, 1) and helpers.once(tmp_path / "fault"):
            threading.Event().wait()
        return helpers.mse(model, batch)

    workers, recovery = ScalingConfig(num_workers=(1, 2)), rt.Recovery(stall_seconds=5)
    result = deterministic_fit(trainer, step=never_returns, workers=workers, recovery=recovery)
    assert_matches_single_process(result, trainer)
    assert "Worker 1 stalled: it has been computing" in caplog.text
    assert "in never_returns" in caplog.text


@pytest.mark.parametrize("actor", ["coordinator", "metrics"])
def test_run_survives_the_death_of_a_service_actor(trainer, pool, actor):
    handle, events = getattr(pool, actor), helpers.Events()
    pid = pid_of(handle)
    kill = helpers.At(6, lambda _: os.kill(pid, signal.SIGKILL), rank=0)
    result = deterministic_fit(trainer, workers=2, callbacks=[kill], progress=events)
    assert_matches_single_process(result, trainer)
    assert pid_of(handle) != pid
    assert len(events.of(rt.RunStarted)) == 1


@pytest.mark.parametrize("moment", ["in training", "after the last step"])
def test_metrics_actor_may_die_before_the_driver_learns_of_a_resume(
    trainer, pool, tmp_path, monkeypatch, moment
):
    stop = helpers.At(2, lambda context: context.stop("enough"))
    path, events = deterministic_fit(trainer, name="r", callbacks=[stop]).path, helpers.Events()
    victim, killed = psutil.Process(pid_of(pool.metrics)), tmp_path / "fault"
    interval, catch_up = DriverClient._exchange_interval, DriverClient.catch_up
    monkeypatch.setattr(DriverClient, "_exchange_interval", math.inf)  # It never polls for events.

    def kill_actor():
        victim.kill()
        helpers.assert_all_end([victim])
        DriverClient._exchange_interval = interval
        killed.touch()

    def kill_actor_after_a_save():
        helpers.wait_until(lambda: rt.open_run(path).checkpoints[-1].step == 4)
        kill_actor()

    if moment == "in training":
        callbacks = [helpers.At(6, lambda _: helpers.wait_until(killed.exists))]
        threading.Thread(target=kill_actor_after_a_save).start()
    else:
        callbacks = []
        monkeypatch.setattr(DriverClient, "catch_up", lambda self: (kill_actor(), catch_up(self)))
    result = deterministic_fit(trainer, name="r", workers=2, callbacks=callbacks, progress=events)
    assert killed.exists()
    assert_matches_single_process(result, trainer)
    assert rt.open_run(path).status == "completed"
    assert "Run ended as completed" in Path(path, "experiment.log").read_text()
    if moment == "in training":
        assert [event.step for event in events.of(rt.RunStarted)] == [2]


def test_failed_run_leaves_no_actor_or_placement_group(cluster, tmp_path):
    def step(model, batch):
        if rt.context().rank == 1:
            raise ValueError("broken")
        return helpers.mse(model, batch)

    before = helpers.ray_things()
    trainer = rt.Trainer(
        workers=2, device="cpu", storage_path=tmp_path, loggers=[], progress="none"
    )
    with pytest.raises(rt.TrainingError, match="Worker 1 failed in step 1: ValueError: broken"):
        trainer.fit(helpers.learner(step=step), helpers.loader())
    helpers.wait_until(lambda: helpers.ray_things() <= before)
