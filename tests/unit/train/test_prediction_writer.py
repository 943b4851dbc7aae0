"""`predict(output=)` writes Parquet and resumes. The oracle is `predict` without `output`."""

import json

import helpers
import pytest
import torch
from cases.prediction_writer import (
    EACH_STREAM,
    assert_other_streams_are_refused,
    assert_written_rows_equal_returned,
    read,
)
from torch.utils.data import DataLoader

import raytrainer as rt


def uneven(shard):
    return list(helpers.loader(40, 3))[shard.rank * 4 : None if shard.rank else 4]


@pytest.mark.parametrize(
    ("data", "workers", "strategy"),
    [(helpers.loader(41, 4), 0, "ddp"), (rt.Shards(uneven), 2, "ddp")],
)
def test_written_rows_equal_the_returned_predictions(trainer, tmp_path, data, workers, strategy):
    assert_written_rows_equal_returned(trainer, tmp_path, data, workers, strategy)


def test_dict_keys_become_columns_and_left_out_microbatch_keeps_its_indices(trainer, tmp_path):
    def step(model, batch):
        if batch[0] != 2:
            rows = torch.ones(2, int(batch[0]), 1, dtype=torch.bfloat16)
            return {"rows": rows, "name": [f"n{n}" for n in batch], "pair": (batch, batch > 0)}

    trainer().predict(helpers.learner(predict_step=step), DataLoader(range(6), 2), output=tmp_path)
    assert read(tmp_path) == {
        "index": [0, 1, 4, 5],
        "rows": [[], [], [[1.0]] * 4, [[1.0]] * 4],
        "name": ["n0", "n1", "n4", "n5"],
        "pair": [{"0": n, "1": n > 0} for n in (0, 1, 4, 5)],
    }


@pytest.mark.parametrize("sharded", [False, True])
def test_second_call_resumes_where_the_first_failed(trainer, tmp_path, sharded):
    notes = helpers.Notes(tmp_path / "notes")

    def step(model, batch):
        if 37 in batch and helpers.once(tmp_path / "failed"):
            raise KeyError("the first time")
        notes.add(*batch.tolist())
        return batch * 2

    def predict(workers):
        notes.path.unlink(missing_ok=True)
        halves = rt.Shards(
            lambda shard: DataLoader(range(shard.rank * 20, shard.rank * 20 + 20), 2)
        )
        data = halves if sharded else DataLoader(range(40), 4)
        trainer(workers=workers).predict(
            helpers.learner(predict_step=step), data, output=tmp_path / "o"
        )
        return sorted(n for row in notes.rows() for n in row)

    with pytest.raises(rt.TrainingError, match="the first time"):
        predict(2)
    again = predict(2 if sharded else 3)
    assert 37 in again
    assert 0 not in again
    assert predict(2) == []
    assert read(tmp_path / "o") == {"index": list(range(40)), "preds": list(range(0, 80, 2))}


def test_folder_with_other_contents_is_refused_and_unchanged(trainer, tmp_path):
    folder = tmp_path / "out"
    before = read(trainer().predict(helpers.learner(), helpers.loader(), output=folder))
    for seed, data, cause in [
        (1, helpers.loader(), "set of weights"),
        (0, helpers.loader(9), "data length"),
        (0, DataLoader(helpers.Noisy(22), 8), "first batch"),
    ]:
        with pytest.raises(rt.ConfigError, match=f"another {cause}"):
            trainer(seed=seed).predict(helpers.learner(), data, output=folder)
    with pytest.raises(rt.ConfigError, match="holds other files"):
        trainer().predict(helpers.learner(), helpers.loader(), output=tmp_path)
    assert read(folder) == before


@pytest.mark.parametrize(
    ("preds", "message"),
    [
        (torch.ones(3), "3 predictions for 8 samples"),
        ({"index": torch.ones(8)}, "a key 'index'"),
        ([object()] * 8, "cannot be written as Parquet"),
    ],
)
def test_predictions_that_cannot_be_written_are_refused(trainer, tmp_path, preds, message):
    learner = helpers.learner(predict_step=lambda model, batch: preds)
    with pytest.raises(rt.ConfigError, match=message):
        trainer().predict(learner, helpers.loader(), output=tmp_path)


@EACH_STREAM
@pytest.mark.parametrize(("workers", "length"), [(0, 6)])
def test_streams_are_compared_by_all_their_batches(trainer, tmp_path, make_data, workers, length):
    assert_other_streams_are_refused(trainer, tmp_path, make_data, workers, length)


def times(factor):
    return helpers.learner(predict_step=lambda model, batch: batch * factor)


def test_changed_code_or_rows_are_refused_unless_if_exists_allows(trainer, tmp_path):
    folder, data = tmp_path / "out", DataLoader(list(range(8)), 2)
    first = read(trainer().predict(times(1), data, output=folder))
    with pytest.raises(rt.ConfigError, match=r'predict_step.factor was 1.*"restart".*"resume"'):
        trainer().predict(times(2), data, output=folder)
    other = DataLoader([*range(7), 9], 2)
    with pytest.raises(rt.ConfigError, match="the set of rows"):
        trainer(if_exists="resume").predict(times(1), other, output=folder)
    assert read(trainer(if_exists="resume").predict(times(2), data, output=folder)) == first
    trainer(if_exists="restart").predict(times(2), data, output=folder)
    assert read(folder)["preds"] == list(range(0, 16, 2))
    assert read(*tmp_path.glob("out.*")) == first


def test_failed_predict_step_may_be_fixed_and_resumed(trainer, tmp_path):
    failing = helpers.learner(predict_step=lambda model, batch: batch if 37 not in batch else 1 / 0)
    with pytest.raises(rt.TrainingError):
        trainer().predict(failing, DataLoader(range(40), 2), output=tmp_path)
    assert read(tmp_path)["index"]
    trainer().predict(times(1), DataLoader(range(40), 2), output=tmp_path)
    assert read(tmp_path)["preds"] == list(range(40))
    with pytest.raises(rt.ConfigError, match="factor was 1"):
        trainer().predict(times(2), DataLoader(range(40), 2), output=tmp_path)


def test_all_files_get_keys_and_types_that_appear_in_later_batches(trainer, tmp_path):
    def step(model, batch):
        return {"boxes": [[0.5]], "late": batch} if batch == 3 else {"boxes": [[]]}

    trainer().predict(helpers.learner(predict_step=step), DataLoader(range(4)), output=tmp_path)
    assert read(tmp_path) == {
        "index": [0, 1, 2, 3],
        "boxes": [[], [], [], [0.5]],
        "late": [None, None, None, 3],
    }


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: json.dumps(record)[:50],
        lambda record: json.dumps({"done": 3}),
        lambda record: json.dumps(record | {"windows": None}),
        lambda record: json.dumps(record | {"counts": ["4"]}),
        lambda record: json.dumps(record | {"job": {"model": 1}}),
        lambda record: json.dumps(record | {"windows": -1, "complete": False}),
        lambda record: json.dumps(record | {"windows": 0, "complete": False}),
        lambda record: json.dumps(record | {"windows": 1}),
        lambda record: json.dumps(record | {"counts": [-4], "complete": False}),
        lambda record: json.dumps(record | {"schema": "junk", "complete": False}),
    ],
    ids=[
        *("truncated", "foreign", "windows", "counts", "job"),
        *("negative-batches", "no-batches", "too-few-batches", "negative-samples", "schema"),
    ],
)
def test_damaged_progress_file_is_reported_and_no_prediction_is_lost(trainer, tmp_path, damage):
    def predict(**settings):
        learner = helpers.learner(predict_step=lambda model, batch: batch)
        return trainer(**settings).predict(learner, DataLoader(range(4), 2), output=folder)

    folder = tmp_path / "out"
    predict()
    progress = folder / "_progress.json"
    progress.write_text(damage(json.loads(progress.read_text())))
    before = helpers.stored_bytes(folder)
    with pytest.raises(rt.CheckpointError, match=r'_progress.json.*if_exists="restart"'):
        predict()
    assert helpers.stored_bytes(folder) == before
    assert read(predict(if_exists="restart"))["preds"] == [0, 1, 2, 3]
    (aside,) = tmp_path.glob("out.*")
    assert helpers.stored_bytes(aside) == before
