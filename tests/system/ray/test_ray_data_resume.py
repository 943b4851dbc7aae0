"""Tests that a run on `RayData` continues with the right rows after a stop or a kill.

The oracles are a plain loop over the same rows, and the uninterrupted run.
"""

import random

import helpers
import pytest
import ray
import ray_datasets
import torch
from ray_datasets import (
    consecutive_batches,
    equivalent_loader,
    noting_step,
    ranged,
    steps_in,
)

import raytrainer as rt
from raytrainer.data.ray_data.loader import RayDataLoader
from raytrainer.data.resume.saved_position import LoaderState

pytestmark = pytest.mark.usefixtures("pool")


@pytest.fixture
def notes(tmp_path):
    return helpers.Notes(tmp_path / "notes")


def test_stop_new_worker_count_and_two_kills_give_the_same_bits(trainer, tmp_path):
    ray_datasets.assert_interruptions_change_nothing(trainer, tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
def test_coordinator_killed_mid_epoch_is_replaced(trainer, notes, tmp_path, workers):
    blocks = ray.data.from_items([{"id": n} for n in range(400)], override_num_blocks=200)
    learner = helpers.learner(step=noting_step(notes))

    def collate(ids):
        return {
            name: torch.from_numpy(column) for name, column in ray_datasets.features()(ids).items()
        }

    kill = ray_datasets.kill_coordinator(2, tmp_path / "killed")

    result = trainer(workers=workers, callbacks=[kill]).fit(
        learner, rt.RayData(blocks, batch_size=16, collate_fn=collate)
    )

    assert (tmp_path / "killed").exists()
    assert steps_in(notes) == consecutive_batches(400, 16)
    helpers.assert_close(result.model, helpers.plain_loop(equivalent_loader(400, 16)))


def test_per_execution_seed_continues_after_a_resume(trainer, notes):
    def shuffled():
        seed = ray.data.RandomSeedConfig(seed=5, reseed_after_execution=True)
        return ranged(24, blocks=3).random_shuffle(seed=seed)

    learner = helpers.learner(step=noting_step(notes))
    for epochs in (1, 2):
        trainer(name="r", epochs=epochs).fit(learner, rt.RayData(shuffled(), batch_size=8))

    (plain := shuffled()).context.execution_options.preserve_order = True
    expected = [set(b["id"]) for _ in range(2) for b in plain.iter_batches(batch_size=8)]
    assert steps_in(notes) == expected
    assert expected[:3] != expected[3:]


def test_resume_rejects_rows_chosen_at_random(trainer, notes):
    data = rt.RayData(ranged(200, 2).filter(lambda _: random.random() < 0.5), batch_size=8)
    learner = helpers.learner(step=noting_step(notes))
    trainer(name="r", callbacks=[helpers.stop_at(3)]).fit(learner, data)

    with pytest.raises(rt.ConfigError, match="does not give the rows that it gave before batch 4"):
        trainer(name="r").fit(learner, data)

    assert len(steps_in(notes)) == 3


def test_epoch_stored_without_row_digests_starts_over(trainer, notes, monkeypatch):
    data = rt.RayData(ranged(16, blocks=2), batch_size=4)
    learner = helpers.learner(step=noting_step(notes))
    with monkeypatch.context() as patch:  # Earlier releases stored no loader state.
        patch.setattr(RayDataLoader, "capture_state", lambda self, epoch: LoaderState())
        trainer(name="r", callbacks=[helpers.stop_at(2)]).fit(learner, data)

    result = trainer(name="r").fit(learner, data)

    assert (result.status, result.epochs) == ("completed", 1)
    assert steps_in(notes) == consecutive_batches(8, 4) + consecutive_batches(16, 4)


def test_resume_rejects_another_dataset(trainer, notes):
    def fit(epochs, rows):
        data = rt.RayData(ranged(rows, 2), batch_size=8)
        return trainer(name="r", epochs=epochs).fit(helpers.learner(step=noting_step(notes)), data)

    fit(1, 16)
    with pytest.raises(rt.ConfigError, match="source rows was 16, and is now 24"):
        fit(2, 24)
