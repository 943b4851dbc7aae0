"""Tests that `metrics.csv` is a copy of the run's record."""

import csv
import io
import shutil
from pathlib import Path

import fsspec
import helpers
import pytest

import raytrainer as rt
from raytrainer.loggers import csv as csv_logger

ODD_NAME = '=a,"b";é'


def read(path):
    return parse(Path(path, "metrics.csv").read_bytes())


def parse(data):
    """Return the steps and values of each column."""
    rows = list(csv.DictReader(io.StringIO(data.decode(), newline=""), strict=True))
    assert [int(row["step"]) for row in rows] == sorted({int(row["step"]) for row in rows})
    return {key: [(int(r["step"]), float(r[key])) for r in rows if r[key]] for key in rows[0]}


def points(rows, key):
    return [(row["step"], row[key]) for row in rows if row.get(key) is not None]


def fit(configured, scale=1.0):
    def step(model, batch):
        if rt.context().step >= 8:
            rt.context().log(ODD_NAME, rt.context().step / 7)
        return helpers.mse(model, batch)

    learner = helpers.learner(step=step, valid_step=lambda m, b: scale * helpers.mse(m, b).loss)
    return configured.fit(learner, helpers.loader(), helpers.loader())


def test_file_follows_resumes_late_columns_and_a_rollback(trainer, monkeypatch):
    monkeypatch.setattr(csv_logger, "_CELLS_PER_CHUNK", 40)
    keep = rt.Checkpoints(keep=[rt.KeepLast(9)])
    settings = {"name": "r", "loggers": [rt.CSV(1)], "checkpoints": keep, "if_exists": "resume"}
    for epochs, scale in ((2, 1.0), (4, 1.0), (3, 2.0)):
        run = rt.open_run(fit(trainer(**settings, epochs=epochs), scale).path)
        columns, steps = read(run.path), run.steps().to_pylist()
        for key in {key for row in run.history for key in row if "/" in key or key == "epoch"}:
            assert columns[key] == points(run.history, key)
        assert columns["step/loss"] == points(steps, "loss")
        assert columns.get(f"step/{ODD_NAME}", []) == points(steps, ODD_NAME)
        assert (f"train/{ODD_NAME}" in columns) == (epochs > 2)
        assert [step for step, _ in columns["valid/loss"]] == [3, 6, 9, 12][:epochs]
        for checkpoint in run.checkpoints[1:]:
            shutil.rmtree(checkpoint.path)


def test_every_steps_on_other_storage(trainer, tmp_path):
    filesystem = fsspec.filesystem("memory")
    storage = {"storage_path": f"/{tmp_path.name}", "storage_filesystem": filesystem}
    fit(trainer(name="r", epochs=3, loggers=[rt.CSV(every_steps=4)], **storage))
    columns = parse(filesystem.cat(f"/{tmp_path.name}/r/metrics.csv"))
    assert [step for step, _ in columns["step"]] == [3, 4, 6, 8, 9]
    assert [step for step, _ in columns["step/loss"]] == [4, 8]


def test_file_is_written_during_training_and_by_sync(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr("raytrainer.tracking.dispatch._SYNC_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(csv_logger, "_PAUSE_PER_WRITE_SECOND", 0)
    file = tmp_path / "runs/r/metrics.csv"

    def wait(context):
        helpers.wait_until(lambda: file.exists() and "step/loss" in file.read_text())

    fit(trainer(name="r", epochs=3, loggers=[rt.CSV(1)], callbacks=[helpers.At(4, wait)]))
    written = read(file.parent)
    assert [step for step, _ in written["step/loss"]] == list(range(1, 10))
    file.unlink()
    assert helpers.cli_in_process("sync", file.parent).returncode == 0
    assert read(file.parent) == written
    assert not (tmp_path / "runs/mlflow.db").exists()


@pytest.mark.parametrize("name", ["=1+1/x", "+a/b", "-a/b", "@a/b", "\t=a/b", 'a/\r\n,"b'])
def test_names_stay_text(name):
    [header] = csv_logger._encode_table({name: csv_logger._Column()})
    expected = name if name.startswith("a") else f"'{name}"
    assert list(csv.reader(io.StringIO(header.decode(), newline=""))) == [["step", expected]]
