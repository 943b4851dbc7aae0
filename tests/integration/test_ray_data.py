"""`RayData` in real runs. The oracles are a plain loop over the same rows, and the unbroken run."""

import random
from collections import Counter

import helpers
import numpy as np
import pyarrow.parquet as pq
import pytest
import ray
import ray_datasets
import torch
import torch.nn.functional as F
from ray_datasets import featured, noting_step, ranged, steps_in
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt
from raytrainer.data.ray_data.loader import RayDataLoader
from raytrainer.data.resume.loader_state import LoaderState

pytestmark = pytest.mark.usefixtures("pool")


def loader(rows, batch_size):
    columns = ray_datasets.features()({"id": np.arange(rows)})
    return DataLoader(TensorDataset(*(torch.from_numpy(columns[k]) for k in "xy")), batch_size)


def in_order(rows, batch_size):
    return [set(range(rows)[n : n + batch_size]) for n in range(0, rows, batch_size)]


def pair(columns):
    return torch.from_numpy(columns["x"]), torch.from_numpy(columns["y"])


@pytest.fixture
def notes(tmp_path):
    return helpers.Notes(tmp_path / "notes")


@pytest.fixture
def reserve_every_cpu(pool):
    """The workers reserve half of the cluster, and this the rest, as a sweep's trials would."""
    groups = []

    def reserve():
        cpus = ray.cluster_resources()["CPU"] - len(pool.slots)
        groups.append(ray.util.placement_group([{"CPU": cpus}]))
        ray.get(groups[-1].ready())

    yield reserve
    for group in groups:
        ray.util.remove_placement_group(group)


def test_steps_are_consecutive_rows_and_match_a_plain_loop(trainer, notes):
    train = rt.RayData(ranged(23, blocks=5), batch_size=7)
    valid = rt.RayData(ranged(11, blocks=2), batch_size=5)

    result = trainer(workers=3, epochs=2).fit(
        helpers.learner(step=noting_step(notes)), train, valid
    )

    rows = notes.rows()
    assert steps_in(notes) == in_order(23, 7) * 2
    assert Counter(row[3] for row in rows if row[0] and row[2] == 1) == {0: 3, 1: 2, 2: 2}
    assert sorted(row[-1] for row in rows if not row[0]) == sorted([*range(11)] * 2)
    expected = helpers.plain_loop(loader(23, 7), epochs=2)
    helpers.assert_close(result.model, expected)
    loss = helpers.mse(expected, next(iter(loader(11, 11)))).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(loss, rel=1e-5)
    helpers.wait_until(lambda: not ray_datasets.coordinators())


def test_a_stop_another_worker_count_and_two_kills_change_no_bit(trainer, tmp_path):
    ray_datasets.assert_breaks_change_nothing(trainer, tmp_path)


def test_a_loss_over_the_global_batch_is_that_of_a_loader_also_in_a_replay(trainer):
    def model():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))

    def contrastive(model, batch):
        similarity = model(batch[0]) @ batch[1].T
        return F.cross_entropy(similarity, torch.arange(len(similarity)))

    learner = helpers.learner(model=model, step=contrastive, grad_accumulation=2)
    data = rt.RayData(ranged(45, blocks=4), batch_size=8, collate_fn=pair)
    result = (own := trainer(workers=2, name="ray")).fit(learner, data)

    helpers.assert_close(result.model, trainer().fit(learner, loader(45, 8)).model, 1e-5)
    replay = own.replay(learner, data, 2)
    assert replay.warnings == []
    assert replay.loss == pytest.approx(replay.recorded_loss, rel=1e-5)
    assert [row for piece in replay.pieces for row in piece.indices] == list(range(16, 32))


def test_a_stop_at_step_12_of_20_trains_no_row_twice(trainer, notes):
    learner = helpers.learner(step=noting_step(notes))
    data = rt.RayData(ranged(320, blocks=7), batch_size=16)

    trainer(name="r", workers=2, callbacks=[helpers.stop_at(12)]).fit(learner, data)
    result = trainer(name="r").fit(learner, data)

    assert sorted(row[-1] for row in notes.rows()) == list(range(320))
    assert steps_in(notes) == in_order(320, 16)
    helpers.assert_close(result.model, helpers.plain_loop(loader(320, 16)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_coordinator_that_dies_with_blocks_to_come_is_replaced(trainer, notes, tmp_path, workers):
    blocks = ray.data.from_items([{"id": n} for n in range(400)], override_num_blocks=200)
    learner = helpers.learner(step=noting_step(notes))

    def collate(ids):
        return {name: torch.from_numpy(each) for name, each in ray_datasets.features()(ids).items()}

    kill = ray_datasets.kill_coordinator(2, tmp_path / "killed")

    result = trainer(workers=workers, callbacks=[kill]).fit(
        learner, rt.RayData(blocks, batch_size=16, collate_fn=collate)
    )

    assert (tmp_path / "killed").exists()
    assert steps_in(notes) == in_order(400, 16)
    helpers.assert_close(result.model, helpers.plain_loop(loader(400, 16)))


def test_a_seed_that_changes_with_each_execution_goes_on_after_a_resume(trainer, notes):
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


def test_rows_that_are_chosen_at_random_are_refused_at_the_resume(trainer, notes):
    data = rt.RayData(ranged(200, 2).filter(lambda _: random.random() < 0.5), batch_size=8)
    learner = helpers.learner(step=noting_step(notes))
    trainer(name="r", callbacks=[helpers.stop_at(3)]).fit(learner, data)

    with pytest.raises(rt.ConfigError, match="does not give the rows that it gave before batch 4"):
        trainer(name="r").fit(learner, data)

    assert len(steps_in(notes)) == 3


def test_an_epoch_that_an_earlier_version_stored_starts_over(trainer, notes, monkeypatch):
    data = rt.RayData(ranged(16, blocks=2), batch_size=4)
    learner = helpers.learner(step=noting_step(notes))
    with monkeypatch.context() as patch:  # Such versions stored an empty bookmark.
        patch.setattr(RayDataLoader, "capture_state", lambda self, epoch: LoaderState())
        trainer(name="r", callbacks=[helpers.stop_at(2)]).fit(learner, data)

    result = trainer(name="r").fit(learner, data)

    assert (result.status, result.epochs) == ("completed", 1)
    assert steps_in(notes) == in_order(8, 4) + in_order(16, 4)


def test_tasks_actors_and_shuffles_run_when_every_cpu_is_reserved(
    trainer, notes, tmp_path, reserve_every_cpu
):
    class Same:  # A class runs in actors.
        def __call__(self, batch):
            return batch

    files = ray.data.read_parquet(ray_datasets.write_ids(tmp_path / "files", 20))
    mapped = featured(files).map_batches(Same, compute=ray.data.ActorPoolStrategy(size=1))
    dataset = mapped.repartition(3).random_shuffle().sort("id")
    reserve_every_cpu()

    trainer(workers=2).fit(
        helpers.learner(step=noting_step(notes)), rt.RayData(dataset, batch_size=6)
    )

    assert steps_in(notes) == in_order(20, 6)


def test_predictions_are_in_the_datas_order_on_any_workers(trainer, tmp_path):
    rows = [{"word": "x" * n, "size": n} for n in range(1, 12)]
    words = rt.RayData(ray.data.from_items(rows, override_num_blocks=4), batch_size=2)

    learner = helpers.learner(predict_step=lambda model, batch: batch["word"])
    assert trainer(workers=3).predict(learner, words) == [row["word"] for row in rows]

    learner = helpers.learner(predict_step=lambda model, batch: batch["size"] - 1)
    stored = pq.read_table(trainer(workers=2).predict(learner, words, output=tmp_path / "out"))
    index, predicted = (column.to_pylist() for column in stored.columns)
    assert sorted(index) == list(range(11))
    assert index == predicted


def test_rows_that_a_collate_fn_drops_or_sorts_keep_their_index(trainer, tmp_path):
    def collate(columns):
        return torch.tensor(sorted(set(columns["id"].tolist()) - {2}, reverse=True))

    learner = helpers.learner(predict_step=lambda model, batch: batch * 10)
    data = rt.RayData(ray.data.range(12), batch_size=4, collate_fn=collate)
    table = pq.read_table(trainer().predict(learner, data, output=tmp_path / "out"))
    kept = [index for index in range(12) if index != 2]
    assert table.sort_by("index").to_pydict() == {"index": kept, "preds": [10 * n for n in kept]}


def test_another_dataset_under_a_runs_name_is_refused(trainer, notes):
    def fit(epochs, rows):
        data = rt.RayData(ranged(rows, 2), batch_size=8)
        return trainer(name="r", epochs=epochs).fit(helpers.learner(step=noting_step(notes)), data)

    fit(1, 16)
    with pytest.raises(rt.ConfigError, match="source rows was 16, and is now 24"):
        fit(2, 24)


def test_an_error_in_the_dataset_fails_the_run_with_its_message(trainer):
    def broken(batch):
        raise ValueError("row 3 is torn")

    data = rt.RayData(ray.data.range(4, override_num_blocks=1).map_batches(broken), batch_size=2)
    with pytest.raises(rt.TrainingError, match="row 3 is torn"):
        trainer(workers=2).fit(helpers.learner(), data)


def test_what_is_no_dataset_is_refused():
    with pytest.raises(rt.ConfigError, match=r"use a ray\.data\.Dataset"):
        rt.RayData([1, 2], batch_size=2)


@pytest.mark.slow
def test_check_passes_on_a_shuffled_dataset(trainer):
    learner = helpers.learner(
        step=lambda model, batch: helpers.mse(model, (batch["x"], batch["y"]))
    )
    train = rt.RayData(ranged(40, 2).random_shuffle(), batch_size=8)
    assert trainer(workers=2).check(learner, train, rt.RayData(ranged(16, 2), batch_size=8)).ok
