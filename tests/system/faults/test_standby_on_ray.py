"""Kills real workers beside a standby worker, and the standby worker itself."""

import os
import signal

import helpers
import pytest
import ray
from recovery_checks import assert_matches_single_process, deterministic_fit, signalling_step

import raytrainer as rt


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_unusable_standby_worker_is_replaced_before_it_is_needed(
    cluster, trainer, tmp_path, number
):
    """With `max_failures=1`, giving a rank to a dead standby worker would fail the run."""
    built, trained = helpers.Notes(tmp_path / "built"), helpers.Notes(tmp_path / "trained")
    step = signalling_step(tmp_path, 6, 1, notes=trained)

    driver = os.getpid()

    def model():
        built.add(os.getpid())
        return helpers.noisy_model()

    def pids(notes):
        return {row[-1] for row in notes.rows()}

    class KillStandby(rt.Callback):
        def on_step_end(self, context):
            if context.step == 2 and context.rank == 0 and helpers.once(tmp_path / "standby"):
                (standby,) = pids(built) - pids(trained) - {driver}
                os.kill(standby, number)
                helpers.wait_until(lambda: len(pids(built) - {driver}) == 4)

    events = helpers.Events()
    result = deterministic_fit(
        trainer,
        step=step,
        model=model,
        workers=2,
        recovery=rt.Recovery(standby_workers=1, max_failures=1),
        callbacks=[KillStandby()],
        progress=events,
    )
    assert_matches_single_process(result, trainer)
    (change,) = events.of(rt.WorkersChanged)
    assert (change.workers, "Worker 1 died" in change.reason) == (2, True)
    assert len(pids(trained)) == 3


def test_standby_worker_does_not_take_what_the_workers_wait_for(cluster, trainer):
    """One CPU is free at first, and then a second one. The two workers need both at once."""
    groups = ray.util.placement_group_table().values()
    live = (group for group in groups if group["state"] != "REMOVED")
    held = sum(bundle["CPU"] for group in live for bundle in group["bundles"].values())
    free = ray.cluster_resources()["CPU"] - held
    blockers = [ray.util.placement_group([{"CPU": count}]) for count in (free - 2, 1)]
    assert all(group.wait(60) for group in blockers)

    class FreeOneCpu(helpers.Events):
        def handle(self, events):
            if any("Waiting for room" in getattr(event, "text", "") for event in events):
                ray.util.remove_placement_group(blockers[1])

    recovery = rt.Recovery(standby_workers=1, start_seconds=60)
    try:
        result = deterministic_fit(trainer, workers=2, recovery=recovery, progress=FreeOneCpu())
    finally:
        ray.util.remove_placement_group(blockers[0])
    assert_matches_single_process(result, trainer)
