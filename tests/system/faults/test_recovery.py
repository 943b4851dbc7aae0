"""Workers and actors die or freeze, and a deterministic run ends as the unbroken one does."""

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
from torch.utils.data import DataLoader

import raytrainer as rt
from raytrainer.runtime.ray import driver_client

STEPS = 12


def fit(trainer, *, step=helpers.mse, valid_step=helpers.mse, **settings):
    learner = helpers.learner(
        model=helpers.noisy_model,
        optimizer=helpers.adamw,
        step=step,
        valid_step=valid_step,
        micro_batch_size=2,
    )
    train, valid = DataLoader(helpers.Noisy(32), 8, shuffle=True), helpers.loader(12, 4)
    return trainer(**{"epochs": 3, "deterministic": True, **settings}).fit(learner, train, valid)


def assert_as_if_unbroken(result, trainer):
    whole = fit(trainer)
    helpers.assert_same_bits(result.model, whole.model)
    assert (result.status, result.history) == ("completed", whole.history)
    run = rt.open_run(result.path)
    assert run.history == whole.history
    assert run.steps()["step"].to_pylist() == list(range(1, STEPS + 1))


def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def striking(folder, at, rank, number=signal.SIGKILL, notes=None):
    """A step in which the worker `rank`, or every worker, sends itself a signal, once."""

    def step(model, batch):
        context = rt.context()
        if notes:
            notes.add(context.step, os.getpid())
        due = context.step == at and rank in (None, context.rank)
        if due and helpers.once(folder / f"struck-{context.rank}"):
            os.kill(os.getpid(), number)
        return helpers.mse(model, batch)

    return step


@pytest.mark.parametrize("rank", [0, 1])
def test_the_survivors_go_on_at_once_and_lose_only_the_step(trainer, tmp_path, rank):
    notes, events = helpers.Notes(tmp_path / "notes"), helpers.Events()
    result = fit(
        trainer,
        step=striking(tmp_path, 6, rank, notes=notes),
        workers=ScalingConfig(num_workers=(1, 3)),
        checkpoints=None,
        progress=events,
    )
    assert_as_if_unbroken(result, trainer)
    change = events.of(rt.WorkersChanged)[0]
    assert (change.workers, f"Worker {rank} died" in change.reason) == (2, True)
    pieces = [step for step, _ in notes.rows()]
    assert [step for step in range(1, STEPS + 1) if pieces.count(step) > 4] == [6]


def test_a_fixed_count_waits_for_a_replacement_also_in_validation(trainer, tmp_path):
    events = helpers.Events()
    result = fit(trainer, valid_step=striking(tmp_path, 8, 0), workers=2, progress=events)
    assert_as_if_unbroken(result, trainer)
    assert [change.workers for change in events.of(rt.WorkersChanged)] == [2]


def test_an_elastic_run_grows_back(trainer, tmp_path):
    class StopWhenWhole(rt.Callback):
        def on_step_end(self, context):
            if context.step > 3 and context.world_size == 2:
                context.stop("whole again")

    events = helpers.Events()
    result = fit(
        trainer,
        step=striking(tmp_path, 2, 1),
        workers=ScalingConfig(num_workers=(1, 2)),
        epochs=10**6,
        callbacks=[StopWhenWhole()],
        validate_every=rt.Every(epochs=10**6),
        checkpoints=None,
        progress=events,
    )
    assert [change.workers for change in events.of(rt.WorkersChanged)] == [1, 2]
    whole = fit(trainer, epochs=None, max_steps=result.steps, checkpoints=None)
    helpers.assert_same_bits(result.model, whole.model)


@pytest.mark.parametrize(("rank", "strategy"), [(None, "ddp"), (1, "zero1")])
def test_state_that_nobody_holds_comes_from_storage(trainer, tmp_path, rank, strategy):
    result = fit(trainer, step=striking(tmp_path, 7, rank), workers=2, strategy=strategy)
    assert_as_if_unbroken(result, trainer)
    assert (tmp_path / "struck-1").exists()


def test_worker_0_may_die_in_a_save(trainer, tmp_path):
    def deadly_rule(checkpoints):
        if len(checkpoints) == 2 and helpers.once(tmp_path / "struck"):
            os.kill(os.getpid(), signal.SIGKILL)
        return checkpoints

    workers = ScalingConfig(num_workers=(1, 2))
    result = fit(trainer, workers=workers, checkpoints=rt.Checkpoints(keep=[deadly_rule]))
    assert_as_if_unbroken(result, trainer)
    assert rt.open_run(result.path).checkpoints[-1].step == STEPS
    assert (tmp_path / "struck").exists()


def test_a_preempted_worker_hands_its_state_over(trainer, tmp_path):
    notes, events = helpers.Notes(tmp_path / "notes"), helpers.Events()
    result = fit(
        trainer,
        step=striking(tmp_path, 5, 1, signal.SIGTERM, notes),
        workers=ScalingConfig(num_workers=(1, 2)),
        strategy="zero1",
        checkpoints=None,
        progress=events,
    )
    assert_as_if_unbroken(result, trainer)
    assert events.of(rt.WorkersChanged)[0].reason == "Worker 1 was asked to leave"
    assert len(notes.rows()) == 4 * STEPS


def test_a_frozen_worker_is_named_and_ended(trainer, tmp_path, caplog):
    notes = helpers.Notes(tmp_path / "notes")
    result = fit(
        trainer,
        step=striking(tmp_path, 6, 0, signal.SIGSTOP, notes),
        workers=ScalingConfig(num_workers=(1, 2)),
        recovery=rt.Recovery(stall_seconds=5),
    )
    assert_as_if_unbroken(result, trainer)
    assert "Worker 0 stalled: it has been silent" in caplog.text
    workers = {pid for step, pid in notes.rows() if step == 1}
    helpers.wait_until(lambda: sum(map(psutil.pid_exists, workers)) == 1)


def test_a_stuck_worker_is_shown_with_its_stack(trainer, tmp_path, caplog):
    def never_returns(model, batch):
        if (rt.context().step, rt.context().rank) == (6, 1) and helpers.once(tmp_path / "struck"):
            threading.Event().wait()
        return helpers.mse(model, batch)

    workers, recovery = ScalingConfig(num_workers=(1, 2)), rt.Recovery(stall_seconds=5)
    result = fit(trainer, step=never_returns, workers=workers, recovery=recovery)
    assert_as_if_unbroken(result, trainer)
    assert "Worker 1 stalled: it has been computing" in caplog.text
    assert "in never_returns" in caplog.text


@pytest.mark.parametrize("actor", ["coordinator", "metrics"])
def test_our_own_actors_may_die(trainer, pool, actor):
    handle, events = getattr(pool, actor), helpers.Events()
    pid = pid_of(handle)
    strike = helpers.At(6, lambda _: os.kill(pid, signal.SIGKILL), rank=0)
    assert_as_if_unbroken(fit(trainer, workers=2, callbacks=[strike], progress=events), trainer)
    assert pid_of(handle) != pid
    assert len(events.of(rt.RunStarted)) == 1


@pytest.mark.parametrize("moment", ["in training", "after the last step"])
def test_the_metrics_actor_may_die_before_the_driver_hears_that_a_run_resumed(
    trainer, pool, tmp_path, monkeypatch, moment
):
    stop = helpers.At(2, lambda context: context.stop("enough"))
    path, events = fit(trainer, name="r", callbacks=[stop]).path, helpers.Events()
    victim, struck = psutil.Process(pid_of(pool.metrics)), tmp_path / "struck"
    period, catch_up = (
        driver_client.DriverClient._exchange_interval,
        driver_client.DriverClient.catch_up,
    )
    monkeypatch.setattr(driver_client.DriverClient, "_period", math.inf)  # It asks for no news.

    def strike():
        victim.kill()
        helpers.assert_all_end([victim])
        driver_client.DriverClient._exchange_interval = period
        struck.touch()

    def strike_after_a_save():
        helpers.wait_until(lambda: rt.open_run(path).checkpoints[-1].step == 4)
        strike()

    if moment == "in training":
        callbacks = [helpers.At(6, lambda _: helpers.wait_until(struck.exists))]
        threading.Thread(target=strike_after_a_save).start()
    else:
        callbacks = []
        monkeypatch.setattr(
            driver_client.DriverClient, "catch_up", lambda self: (strike(), catch_up(self))
        )
    result = fit(trainer, name="r", workers=2, callbacks=callbacks, progress=events)
    assert struck.exists()
    assert_as_if_unbroken(result, trainer)
    assert rt.open_run(path).status == "completed"
    assert "Run ended as completed" in Path(path, "experiment.log").read_text()
    if moment == "in training":
        assert [event.step for event in events.of(rt.RunStarted)] == [2]


def test_too_many_failures_save_and_fail(trainer, tmp_path):
    workers, recovery = ScalingConfig(num_workers=(1, 2)), rt.Recovery(max_failures=0)
    with pytest.raises(rt.TrainingError, match=r"Worker 1 died.*max_failures=0"):
        fit(trainer, name="r", step=striking(tmp_path, 6, 1), workers=workers, recovery=recovery)
    assert_as_if_unbroken(fit(trainer, name="r"), trainer)


def test_a_failed_run_leaves_no_actor_or_placement_group(cluster, tmp_path):
    def step(model, batch):
        if rt.context().rank == 1:
            raise ValueError("broken")
        return helpers.mse(model, batch)

    before = helpers.ray_things()
    own = rt.Trainer(workers=2, device="cpu", storage_path=tmp_path, loggers=[], progress="none")
    with pytest.raises(rt.TrainingError, match="Worker 1 failed in step 1: ValueError: broken"):
        own.fit(helpers.learner(step=step), helpers.loader())
    helpers.wait_until(lambda: helpers.ray_things() <= before)
