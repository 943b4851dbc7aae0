"""`replay` with each feature and after lost workers, against the run's own record.

The representative cases are in tests/unit/debug/test_replay.py.
"""

import itertools
import os
import shutil
import signal

import helpers
import pytest
from cases.replay import (
    CASES,
    QUICK_CASES,
    assert_case_replays,
    assert_faithful,
    assert_random_steps_replay,
    assert_retuned_run_replays,
    noisy_learner,
    shuffled,
)

import raytrainer as rt


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_random_steps_give_the_recorded_loss(trainer, workers):
    assert_random_steps_replay(trainer, workers)


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_every_step_of_a_run_that_lost_a_worker_is_replayed(trainer, tmp_path, strategy):
    from ray.train import ScalingConfig

    def die(context):
        if helpers.once(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)

    runner = trainer(
        workers=ScalingConfig(num_workers=(2, 3)),
        epochs=4,
        strategy=strategy,
        callbacks=[helpers.At(5, die, rank=0)],
        recovery=rt.Recovery(spare_every=None),
        checkpoints=rt.Checkpoints(keep=[rt.KeepLast(9)]),
    )
    runner.fit(learner := noisy_learner(grad_accumulation=2), shuffled())
    assert (tmp_path / "died").exists()
    assert_faithful(runner, learner, shuffled(), range(1, 13))


def test_redone_steps_keep_their_first_split(trainer, tmp_path):
    keep = rt.Checkpoints(every=rt.Every(steps=2), keep=[rt.KeepLast(99)])
    settings, learner = {"name": "r", "checkpoints": keep}, noisy_learner()
    trainer(workers=3, max_steps=9, **settings).fit(learner, shuffled())
    for folder in sorted((tmp_path / "runs/r/checkpoints").iterdir())[2:]:
        shutil.rmtree(folder)  # As if the driver had died before they were written.
    (runner := trainer(workers=2, max_steps=14, **settings)).fit(learner, shuffled())
    replays = [assert_faithful(runner, learner, shuffled(), [step]) for step in range(1, 15)]
    assert [len(replay.pieces) for replay in replays] == [3] * 9 + [2] * 5


@pytest.mark.parametrize("case", [case for case in CASES if case not in QUICK_CASES])
def test_replay_is_faithful_with(trainer, case):
    assert_case_replays(trainer, case)


@pytest.mark.parametrize(
    ("name", "rate"),
    [("phases", 0.01), *itertools.product(["groups", "one cycle", "no scheduler"], [0.01, 0.002])],
)
def test_each_phase_and_group_keeps_its_recorded_hyperparameters(trainer, name, rate):
    assert_retuned_run_replays(trainer, name, rate)
