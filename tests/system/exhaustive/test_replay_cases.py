"""`replay` with each feature, in rare cases and after lost workers, against the run's own record.

The representative cases are in tests/unit/debug/test_replay.py.
"""

import copy
import math
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import helpers
import pytest
from cases.replay import (
    CASES,
    QUICK_CASES,
    RETUNED,
    assert_case_replays,
    assert_faithful,
    assert_random_steps_replay,
    assert_retuned_run_replays,
    cosine_with_floor,
    noisy_learner,
    shuffled,
)
from torch.utils.data import DataLoader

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


@pytest.mark.parametrize("rate", [0.01, 0.002])
@pytest.mark.parametrize("name", RETUNED)
def test_each_phase_and_group_keeps_its_recorded_hyperparameters(trainer, name, rate):
    assert_retuned_run_replays(trainer, name, rate)


def test_replay_passes_a_stop_and_a_damaged_checkpoint(trainer, tmp_path):
    runner = trainer(name="r", epochs=2, callbacks=[helpers.stop_at(3)])
    for _ in range(2):
        runner.fit(noisy_learner(), shuffled())
    for checkpoint in rt.open_run(tmp_path / "runs/r").checkpoints:
        Path(checkpoint.path, "state.json").write_text("{}")
    assert_faithful(runner, noisy_learner(), shuffled(), [9])


def test_failure_in_the_first_step_of_a_call_has_the_split_of_that_call(trainer):
    def step(model, batch):
        return helpers.mse(model, batch).loss * (math.nan if rt.context().rank else 1)

    learner = noisy_learner(step=step, on_nonfinite="raise")
    source = trainer(name="r", max_steps=4).fit(learner, shuffled())
    for name in ("branch", "r"):
        runner = trainer(name=name, workers=2)
        with pytest.raises(rt.TrainingError, match="in step 5"):
            runner.fit(learner, shuffled(), resume_from=source.path)
        replay = runner.replay(learner, shuffled(), 5)
        assert [math.isnan(microbatch.loss) for microbatch in replay.pieces] == [False, True]
        with pytest.raises(rt.ConfigError, match="step=6"):
            runner.replay(learner, shuffled(), 6)


def test_each_rank_has_its_own_copy_of_the_state_of_shards(trainer):
    generator = random.Random(0)

    def shard(shard):
        return DataLoader(
            helpers.Noisy(24), 4, sampler=generator.sample(range(24), 24)[shard.rank :: 2]
        )

    (runner := trainer(workers=2, epochs=4)).fit(noisy_learner(), rt.Shards(shard))
    assert_faithful(runner, noisy_learner(), rt.Shards(shard), [2, 5, 11])


def test_run_without_recorded_hyperparameters_keeps_its_first_rate(trainer, tmp_path):
    for epochs in (2, 3):
        (runner := trainer(name="r", epochs=epochs)).fit(
            noisy_learner(scheduler=cosine_with_floor), shuffled()
        )
    shutil.rmtree(tmp_path / "runs/r/metrics/hyperparameters")
    assert_faithful(runner, noisy_learner(scheduler=cosine_with_floor), shuffled(), [11])


def test_uncopyable_callback_and_its_model_are_restored(trainer):
    model, counter = helpers.noisy_model(), helpers.Counter()
    counter.lock = threading.Lock()
    shrink = helpers.At(14, lambda context: model[0].weight.data.mul_(0.5))
    (runner := trainer(epochs=3, callbacks=[counter, shrink])).fit(
        noisy_learner(model=model), shuffled()
    )
    trained = copy.deepcopy(model)
    (warning,) = runner.replay(noisy_learner(model=model), shuffled(), 16).warnings
    assert "a copy of the model" in warning
    helpers.assert_same_bits(model, trained)
    assert counter.steps == 18


def test_damaged_record_of_splits_is_rebuilt_by_the_next_resume(trainer, tmp_path):
    trainer(name="r").fit(noisy_learner(micro_batch_size=2), shuffled())
    (tmp_path / "runs/r/metrics/cuts.json").write_text("[[")
    (runner := trainer(name="r", epochs=2)).fit(noisy_learner(), shuffled())
    assert len(assert_faithful(runner, noisy_learner(), shuffled(), [3]).pieces) == 4
