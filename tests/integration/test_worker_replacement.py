"""Kills a real worker process. The oracle is the same deterministic run in a single process."""

import itertools

import helpers
import psutil
from recovery_checks import assert_matches_single_process, deterministic_fit, signalling_step

import raytrainer as rt


def test_worker_killed_in_validation_is_replaced(trainer, tmp_path):
    """The replacement takes the dead worker's place in the warm pool, for the tests that follow."""
    notes, events = helpers.Notes(tmp_path / "notes"), helpers.Events()
    valid_step = signalling_step(tmp_path, 8, 0, notes=notes)
    result = deterministic_fit(trainer, valid_step=valid_step, workers=2, progress=events)
    assert_matches_single_process(result, trainer)
    (change,) = events.of(rt.WorkersChanged)
    assert (change.workers, "Worker 0 died" in change.reason) == (2, True)
    # Step 4 is redone, with the replacement, if the kill interrupts the writing of its checkpoint.
    first_pids = {pid for _, pid in itertools.takewhile(lambda row: row[0] == 4, notes.rows())}
    last_pids = {pid for step, pid in notes.rows() if step == 12}
    assert (len(first_pids - last_pids), len(last_pids - first_pids)) == (1, 1)
    assert all(map(psutil.pid_exists, last_pids))
