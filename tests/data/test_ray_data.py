"""`RayData` on real workers: every row counts once, however the blocks fall."""

import os
import signal
from collections import Counter

import kit
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch

import raytrainer as rt

pytestmark = pytest.mark.usefixtures("pool")


def table(rows):
    inputs, targets = kit.regression(rows).tensors
    return {"id": np.arange(rows), "x": inputs.numpy(), "y": targets.numpy()}


def rows_of(count, blocks):
    whole = table(count)
    ids = ray.data.range(count, override_num_blocks=blocks)
    return ids.map_batches(lambda batch: {name: whole[name][batch["id"]] for name in whole})


def noting_step(notes):
    def step(model, batch):
        context = rt.context()
        for row in batch["id"].tolist():
            notes.add(int(model.training), context.epoch, context.step, context.rank, row)
        return kit.mse(model, (batch["x"], batch["y"]))

    return step


def seen(rows, training, epoch):
    return sorted(row[-1] for row in rows if row[:2] == (training, epoch))


def replayed(rows, count):
    """A plain loop over the steps that the workers noted."""
    steps = {}
    for training, _, step, _, row in rows:
        if training:
            steps.setdefault(step, []).append(row)
    return kit.plain_loop([kit.regression(count)[steps[step]] for step in sorted(steps)])


def split_actors():
    actors = ray._private.state.actors().values()
    return [a for a in actors if a["ActorClassName"] == "Dealer" and a["State"] != "DEAD"]


@pytest.fixture
def notes(tmp_path):
    return kit.Notes(tmp_path / "notes")


@pytest.fixture
def no_free_cpu(pool):
    """The workers reserve half of the cluster, and this the rest, as a sweep's trials would."""
    rest = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] - len(pool.slots)}])
    ray.get(rest.ready())
    kit.wait_until(lambda: not ray.available_resources().get("CPU"))
    yield
    ray.util.remove_placement_group(rest)


def test_two_epochs_cover_each_row_once_and_match_a_plain_loop(trainer, notes):
    train = rt.RayData(rows_of(23, blocks=5), batch_size=7)
    valid = rt.RayData(rows_of(11, blocks=2), batch_size=5)  # Its last row leaves two idle.

    result = trainer(workers=3, epochs=2).fit(kit.learner(step=noting_step(notes)), train, valid)

    rows = notes.rows()
    for epoch in (1, 2):
        assert seen(rows, 1, epoch) == list(range(23))
        assert seen(rows, 0, epoch) == list(range(11))
    assert Counter(row[3] for row in rows if row[0] and row[2] == 1) == {0: 3, 1: 2, 2: 2}
    expected = replayed(rows, 23)
    kit.assert_close(result.model, expected)
    loss = kit.mse(expected, kit.regression(11).tensors).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(loss, rel=1e-5)
    kit.wait_until(lambda: not split_actors())


@pytest.mark.parametrize(("blocks", "workers"), [(1, 2), (3, 2), (40, 3)])
def test_every_step_but_the_last_is_a_whole_batch(trainer, notes, blocks, workers):
    train = rt.RayData(rows_of(71, blocks), batch_size=16)
    result = trainer(workers=workers).fit(kit.learner(step=noting_step(notes)), train)
    assert rt.open_run(result.path).steps()["samples"].to_pylist() == [16, 16, 16, 16, 7]
    assert seen(notes.rows(), 1, 1) == list(range(71))
    kit.assert_close(result.model, replayed(notes.rows(), 71))


def test_a_resume_takes_the_stopped_epoch_from_its_start(trainer, notes):
    train = rt.RayData(rows_of(16, blocks=4), batch_size=4)
    learner = kit.learner(step=noting_step(notes))
    settings = {"name": "run", "workers": 2, "epochs": 2}

    stopped = trainer(**settings, callbacks=[kit.stop_at(6)]).fit(learner, train)
    before = notes.rows()
    resumed = trainer(**settings, callbacks=[kit.stop_at(6)]).fit(learner, train)

    assert (stopped.status, stopped.steps, stopped.epochs) == ("interrupted", 6, 1)
    assert (resumed.status, resumed.epochs) == ("completed", 2)
    after = notes.rows()[len(before) :]
    assert seen(before, 1, 1) == list(range(16))
    assert seen(after, 1, 1) == []
    assert seen(after, 1, 2) == list(range(16))
    kit.assert_close(resumed.model, replayed(notes.rows(), 16))


def test_reading_mapping_and_shuffling_go_on_when_every_cpu_is_reserved(
    trainer, notes, tmp_path, request
):
    whole = table(20)
    (tmp_path / "files").mkdir()
    for part in range(2):
        pq.write_table(pa.table({"id": whole["id"][part::2]}), tmp_path / f"files/{part}.parquet")

    class Lookup:  # A class runs in actors.
        def __call__(self, batch):
            return {name: whole[name][batch["id"]] for name in whole}

    files = ray.data.read_parquet(str(tmp_path / "files")).random_shuffle()
    dataset = files.map_batches(Lookup, compute=ray.data.ActorPoolStrategy(size=1))
    request.getfixturevalue("no_free_cpu")  # Only now: `read_parquet` has run a task of its own.

    result = trainer(workers=2, epochs=1).fit(
        kit.learner(step=noting_step(notes)), rt.RayData(dataset, batch_size=6)
    )

    assert seen(notes.rows(), 1, 1) == list(range(20))
    kit.assert_close(result.model, replayed(notes.rows(), 20))


def test_the_epoch_starts_over_when_worker_0_dies_with_the_stream(trainer, notes, tmp_path):
    marker = tmp_path / "died"

    def die(context):
        if kit.once(marker):
            os.kill(os.getpid(), signal.SIGKILL)

    result = trainer(workers=2, epochs=1, callbacks=[kit.At(2, die, rank=0)]).fit(
        kit.learner(step=noting_step(notes)), rt.RayData(rows_of(48, blocks=24), batch_size=4)
    )

    assert result.status == "completed"
    rows = [row for row in notes.rows() if row[0] == 1]
    assert sorted(row[-1] for row in rows[-48:]) == list(range(48))


def test_in_this_process_with_text_columns_and_a_collate_function(trainer):
    words = ray.data.from_items(
        [{"word": "x" * n, "size": n} for n in range(1, 8)], override_num_blocks=2
    )
    learner = kit.learner(predict_step=lambda model, batch: batch["word"])
    assert sorted(trainer().predict(learner, rt.RayData(words, batch_size=3))) == [
        "x" * n for n in range(1, 8)
    ]

    learner = kit.learner(predict_step=lambda model, batch: batch)
    doubled = rt.RayData(words, batch_size=3, collate_fn=lambda c: torch.tensor(c["size"] * 2))
    assert sorted(trainer().predict(learner, doubled).tolist()) == list(range(2, 16, 2))


def test_an_error_in_the_dataset_fails_the_run_with_its_message(trainer):
    def broken(batch):
        raise ValueError("row 3 is torn")

    data = rt.RayData(ray.data.range(4, override_num_blocks=1).map_batches(broken), batch_size=2)
    with pytest.raises(rt.TrainingError, match="row 3 is torn"):
        trainer(workers=2).fit(kit.learner(), data)


def test_what_cannot_work_is_refused(trainer):
    with pytest.raises(rt.ConfigError, match=r"use a ray\.data\.Dataset"):
        rt.RayData([1, 2], batch_size=2)
    with pytest.raises(rt.ConfigError, match=r"batch_size=1: .* use at least 2"):
        trainer(workers=2).fit(kit.learner(), rt.RayData(ray.data.range(4), batch_size=1))
