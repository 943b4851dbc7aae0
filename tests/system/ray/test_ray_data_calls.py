"""Tests `RayData` with replay, predict and check, on a full cluster, and when the dataset fails.

The oracles are a `DataLoader` over the same rows, and the rows' known order.
"""

import helpers
import pyarrow.parquet as pq
import pytest
import ray
import ray_datasets
import torch
import torch.nn.functional as F
from ray_datasets import (
    consecutive_batches,
    equivalent_loader,
    featured,
    noting_step,
    ranged,
    steps_in,
)
from torch import nn

import raytrainer as rt

pytestmark = pytest.mark.usefixtures("pool")


@pytest.fixture
def notes(tmp_path):
    return helpers.Notes(tmp_path / "notes")


@pytest.fixture
def reserve_every_cpu(pool):
    """Return a function that reserves the CPUs that the workers leave, as trials would."""
    groups = []

    def reserve():
        cpus = ray.cluster_resources()["CPU"] - len(pool.slots)
        groups.append(ray.util.placement_group([{"CPU": cpus}]))
        ray.get(groups[-1].ready())

    yield reserve
    for group in groups:
        ray.util.remove_placement_group(group)


def to_tensors(columns):
    return torch.from_numpy(columns["x"]), torch.from_numpy(columns["y"])


def test_global_batch_loss_matches_a_dataloader_and_replays(trainer):
    def model():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))

    def contrastive(model, batch):
        similarity = model(batch[0]) @ batch[1].T
        return F.cross_entropy(similarity, torch.arange(len(similarity)))

    learner = helpers.learner(model=model, step=contrastive, grad_accumulation=2)
    data = rt.RayData(ranged(45, blocks=4), batch_size=8, collate_fn=to_tensors)
    two_workers = trainer(workers=2, name="ray")
    result = two_workers.fit(learner, data)

    helpers.assert_close(result.model, trainer().fit(learner, equivalent_loader(45, 8)).model, 1e-5)
    replay = two_workers.replay(learner, data, 2)
    assert replay.warnings == []
    assert replay.loss == pytest.approx(replay.recorded_loss, rel=1e-5)
    assert [row for microbatch in replay.pieces for row in microbatch.indices] == list(
        range(16, 32)
    )


def test_tasks_actors_and_shuffles_run_when_every_cpu_is_reserved(
    trainer, notes, tmp_path, reserve_every_cpu
):
    class Identity:  # Ray Data runs a class in actors.
        def __call__(self, batch):
            return batch

    files = ray.data.read_parquet(ray_datasets.write_ids(tmp_path / "files", 20))
    mapped = featured(files).map_batches(Identity, compute=ray.data.ActorPoolStrategy(size=1))
    dataset = mapped.repartition(3).random_shuffle().sort("id")
    reserve_every_cpu()

    trainer(workers=2).fit(
        helpers.learner(step=noting_step(notes)), rt.RayData(dataset, batch_size=6)
    )

    assert steps_in(notes) == consecutive_batches(20, 6)


def test_predictions_keep_the_dataset_order_on_any_worker_count(trainer, tmp_path):
    rows = [{"word": "x" * n, "size": n} for n in range(1, 12)]
    words = rt.RayData(ray.data.from_items(rows, override_num_blocks=4), batch_size=2)

    learner = helpers.learner(predict_step=lambda model, batch: batch["word"])
    assert trainer(workers=3).predict(learner, words) == [row["word"] for row in rows]

    learner = helpers.learner(predict_step=lambda model, batch: batch["size"] - 1)
    stored = pq.read_table(trainer(workers=2).predict(learner, words, output=tmp_path / "out"))
    index, predicted = (column.to_pylist() for column in stored.columns)
    assert sorted(index) == list(range(11))
    assert index == predicted


def test_predictions_keep_their_index_if_collate_fn_drops_or_sorts_rows(trainer, tmp_path):
    def collate(columns):
        return torch.tensor(sorted(set(columns["id"].tolist()) - {2}, reverse=True))

    learner = helpers.learner(predict_step=lambda model, batch: batch * 10)
    data = rt.RayData(ray.data.range(12), batch_size=4, collate_fn=collate)
    table = pq.read_table(trainer().predict(learner, data, output=tmp_path / "out"))
    remaining = [index for index in range(12) if index != 2]
    assert table.sort_by("index").to_pydict() == {
        "index": remaining,
        "preds": [10 * n for n in remaining],
    }


def test_dataset_error_fails_the_run_with_its_message(trainer):
    def broken(batch):
        raise ValueError("row 3 is torn")

    data = rt.RayData(ray.data.range(4, override_num_blocks=1).map_batches(broken), batch_size=2)
    with pytest.raises(rt.TrainingError, match="row 3 is torn"):
        trainer(workers=2).fit(helpers.learner(), data)


def test_check_passes_on_a_shuffled_dataset(trainer):
    learner = helpers.learner(
        step=lambda model, batch: helpers.mse(model, (batch["x"], batch["y"]))
    )
    train = rt.RayData(ranged(40, 2).random_shuffle(), batch_size=8)
    assert trainer(workers=2).check(learner, train, rt.RayData(ranged(16, 2), batch_size=8)).ok
