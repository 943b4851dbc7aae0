"""Checks that the kill of a worker on a thread ends only that worker."""

import os
import sys
import time

import fault_injection
import helpers
import torch
from fault_injection import Strike
from recovery_checks import reference_run

import raytrainer as rt
from raytrainer.checkpoint.store import CheckpointStore


def assert_kill_leaves_this_process_unchanged(trainer, tmp_path, strategy, then):
    """Kill rank 0 at the end of an epoch, or in the next call of `then`. It must be replaced."""

    def process_state():
        patched = CheckpointStore.write, os.kill, time.sleep, sys.stdout
        return patched, torch.get_rng_state().tolist(), torch.get_num_threads()

    events, settings = helpers.Events(), {"workers": 2, "strategy": strategy}
    injector = Strike(tmp_path / "struck", fault_injection.kill, "on_epoch_end", then=then, rank=0)
    before = process_state()
    result = fault_injection.fit(trainer, injector, progress=events, **settings)
    assert process_state() == before
    (change,) = events.of(rt.WorkersChanged)
    assert (change.workers, change.reason.startswith("Worker 0 died")) == (2, True)
    fault_injection.assert_same_end(result, reference_run(trainer, **settings))
