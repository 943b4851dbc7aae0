"""Kills real workers beside a standby worker, and the standby worker itself."""

import os

import helpers
import psutil
from recovery_checks import assert_matches_single_process, deterministic_fit, signalling_step

import raytrainer as rt


def test_standby_worker_that_has_died_is_replaced_before_it_is_needed(cluster, trainer, tmp_path):
    """With `max_failures=1`, giving a rank to the dead standby worker would fail the run."""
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
                psutil.Process(standby).kill()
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
