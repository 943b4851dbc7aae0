"""Tests recovery from truncated files, failed writes and deleted folders."""

import errno
import os
from pathlib import Path

import helpers
import pyarrow.parquet as pq
import pytest
from cases.damaged_runs import assert_survives_truncation, steps_of, truncate
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrainer as rt
from raytrainer.loggers.run_reader import ReadCursor, read_unsent_metrics
from raytrainer.storage import lock
from raytrainer.storage.files import Files
from raytrainer.tracking import tables


@pytest.mark.parametrize(("keep_last", "fraction"), [(1, 0), (2, 0.6)])
def test_resume_survives_any_one_truncated_file(trainer, tmp_path, caplog, keep_last, fraction):
    assert_survives_truncation(trainer, tmp_path, caplog, keep_last, fraction)


@pytest.mark.parametrize(("number", "first", "last"), [(0, 1, 4), (1, 5, 8), (2, 9, 9)])
def test_readers_continue_after_lost_steps(trainer, monkeypatch, number, first, last):
    def sent(cursor):
        chunks = list(read_unsent_metrics(Files.at(run), cursor, 1))
        points = [point for chunk in chunks for point in chunk.points if point.name == "step/loss"]
        return [point.step for point in points], chunks[-1].cursor

    monkeypatch.setattr(tables, "ROWS_PER_FILE", 4)
    run = trainer(name="r", epochs=3).fit(helpers.learner(), helpers.loader()).path
    _, cursor = sent(ReadCursor())
    truncate(f"{run}/metrics/steps/{number:06d}.parquet")
    result = trainer(name="r", epochs=5).fit(helpers.learner(), helpers.loader())
    assert f"steps {first} to {last} are missing" in result.warnings[0]
    remaining = [step for step in range(1, 16) if not first <= step <= last]
    assert (
        steps_of(result) == pq.read_table(f"{run}/metrics/steps")["step"].to_pylist() == remaining
    )
    assert (sent(ReadCursor())[0], sent(cursor)[0]) == (remaining, list(range(10, 16)))


def test_tensorboard_has_each_point_once_after_losing_its_cursor(trainer):
    for epochs in (1, 2):
        run_trainer = trainer(name="r", epochs=epochs, loggers=[rt.TensorBoard(every_steps=1)])
        run = run_trainer.fit(helpers.learner(), helpers.loader()).path
        truncate(f"{run}/tensorboard/cursor.json")
    reader = EventAccumulator(f"{run}/tensorboard").Reload()
    assert [point.step for point in reader.Scalars("step/loss")] == list(range(1, 7))


def test_checkpoint_dependencies_are_synced_before_its_manifest(trainer, monkeypatch):
    synced, fsync = [], os.fsync

    def recording_fsync(descriptor):
        synced.append(os.readlink(f"/proc/self/fd/{descriptor}").partition("runs/r")[2])
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    trainer(name="r").fit(helpers.learner(), helpers.loader())
    before = synced[: next(n for n, path in enumerate(synced) if "manifest" in path)]
    for name in ("000000.parquet", "history.jsonl", "model.safetensors"):
        assert any(name in path for path in before), name
    assert {"", "/metrics", "/metrics/steps", "/checkpoints"} <= set(before)


@pytest.mark.parametrize("checkpoints", [rt.Checkpoints(), None])
@pytest.mark.parametrize("workers", [0, 2])
def test_steps_that_cannot_be_stored_fail_the_run(trainer, tmp_path, workers, checkpoints):
    def step(model, batch):
        if rt.context().step == 1:  # A file where their folder belongs.
            (run / "metrics").mkdir(exist_ok=True)
            (run / "metrics/steps").touch()
        return helpers.mse(model, batch)

    run = tmp_path / "runs/r"
    run_trainer = trainer(name="r", workers=workers, checkpoints=checkpoints)
    with pytest.raises(rt.CheckpointError, match=r"Cannot write the record of .*runs/r"):
        run_trainer.fit(helpers.learner(step=step), helpers.loader())
    (run / "metrics/steps").unlink()
    assert steps_of(run_trainer.fit(helpers.learner(), helpers.loader())) == [1, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_deleted_run_folder_fails_the_run_and_frees_the_name(trainer, tmp_path, workers):
    def delete(_):
        os.rename(tmp_path / "runs/r", tmp_path / "trash")

    run_trainer = trainer(
        name="r", workers=workers, max_steps=10**9, callbacks=[helpers.At(2, delete, 0)]
    )
    run_trainer.checkpoints = rt.Checkpoints(every=rt.Every(steps=10**9))
    with pytest.raises(rt.CheckpointError, match="runs/r was deleted or moved while it trained"):
        run_trainer.fit(helpers.learner(), helpers.loader())
    assert steps_of(trainer(name="r").fit(helpers.learner(), helpers.loader())) == [1, 2, 3]


def test_params_that_could_not_be_read_back_are_refused(trainer, tmp_path):
    with pytest.raises(rt.ConfigError, match="params is too large"):
        trainer(params={"text": "語" * 3_000_000}).fit(helpers.learner(), helpers.loader())
    assert not (tmp_path / "runs").exists()


def test_mount_without_file_locks_uses_a_lease(trainer, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def check_lease(_):
        seen.extend([(tmp_path / "runs/r/lease.json").exists(), rt.open_run(run).status])
        with pytest.raises(rt.ConfigError, match="another driver"):
            trainer(name="r").fit(helpers.learner(), helpers.loader())

    monkeypatch.setattr(os, "lockf", refuse)
    # The second driver is refused once it sees a renewal, so the first renews often.
    monkeypatch.setattr(lock, "rewrite_interval", lambda *_: 0.1)
    monkeypatch.setattr(lock, "_CHECK_SECONDS", 0.1)
    run, seen = tmp_path / "runs/r", []
    run_trainer = trainer(name="r", callbacks=[helpers.At(1, check_lease)])
    assert run_trainer.fit(helpers.learner(), helpers.loader()).steps == 3
    assert (seen, (run / "lease.json").exists()) == ([True, "running"], False)


@pytest.mark.parametrize("damage", ["flip", "delete", "retype"])
def test_flipped_deleted_or_mistyped_record_is_reported(trainer, damage):
    run = Path(trainer(name="r").fit(helpers.learner(), helpers.loader()).path)
    steps = run / "metrics/steps/000000.parquet"
    if damage == "flip":
        data = bytearray(steps.read_bytes())
        column = pq.read_metadata(steps).row_group(0).column(0)
        data[column.data_page_offset + column.total_compressed_size - 1] ^= 64
        steps.write_bytes(data)
    elif damage == "delete":
        steps.unlink()
    else:
        (run / "metrics/live.json").write_text('{"warnings": 0}')
    result = trainer(name="r", epochs=2).fit(helpers.learner(), helpers.loader())
    assert ["are missing" in warning for warning in result.warnings] == [True]
    assert steps_of(result) == list(range(1 if damage == "retype" else 4, 7))


def test_checkpoints_need_neither_the_log_nor_the_lock_file(trainer, tmp_path, caplog):
    (tmp_path / "runs/r/experiment.log").mkdir(parents=True)
    purge = helpers.At(1, lambda _: (tmp_path / "runs/r/.lock").unlink())
    result = trainer(name="r", callbacks=[purge]).fit(helpers.learner(), helpers.loader())
    assert (steps_of(result), rt.open_run(result.path).checkpoint().step) == ([1, 2, 3], 3)
    assert caplog.text.count("Cannot write the record") == 1
