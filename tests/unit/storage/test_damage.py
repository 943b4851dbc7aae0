"""Power cuts, full disks and deleted folders."""

import errno
import os
import shutil
from pathlib import Path

import helpers
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrainer as rt
from raytrainer.loggers.run_reader import ReadCursor, read_unsent_metrics
from raytrainer.storage.files import Files
from raytrainer.tracking import tables


def steps_of(result):
    return rt.open_run(result.path).steps()["step"].to_pylist()


def cut(path, share=0.5):
    os.truncate(path, int(os.path.getsize(path) * share))
    return Path(path).read_bytes()


@pytest.mark.parametrize("share", [0, 0.6])
@pytest.mark.parametrize("kept", [1, 2])
def test_each_file_is_cut_short_in_turn(trainer, tmp_path, caplog, kept, share):
    def fit(name, epochs, **settings):
        settings |= {"checkpoints": rt.Checkpoints(keep=rt.KeepLast(kept))}
        own = trainer(name=name, epochs=epochs, loggers=[rt.TensorBoard()], **settings)
        return own.fit(helpers.learner(), helpers.loader(), helpers.loader())

    unbroken, run = fit("unbroken", 3), Path(fit("whole", 2).path)
    for name in ("stop.json", "metrics/mlflow.json"):
        (run / name).write_text('{"reason": "left behind"}')
    names = sorted(str(path.relative_to(run)) for path in run.rglob("*") if path.is_file())
    assert len(names) == 14 + 4 * kept
    for number, name in enumerate(names):
        copy = shutil.copytree(run, run.with_name(str(number)))
        left = cut(copy / name, share)
        caplog.clear()
        if kept == 1 and name.startswith("checkpoints"):
            with pytest.raises(rt.CheckpointError, match=f'{name}.*Restore .* if_exists="restart"'):
                fit(copy.name, 3)
            continue
        result = fit(copy.name, 3, if_exists="resume" if name == "job.json" else "auto")
        helpers.assert_same_bits(result.model, unbroken.model)
        assert rt.open_run(copy).history == unbroken.history, name
        assert steps_of(result) == list(range(7 if "steps" in name else 1, 10)), name
        repaired = name.endswith((".json", ".parquet")) or (share and name.endswith(".jsonl"))
        if repaired and not name.startswith(("checkpoints", "stop")):
            assert [path.read_bytes() for path in copy.glob("damaged/*")] == [left], name
            assert [name in text and text in caplog.text for text in result.warnings] == [True]


@pytest.mark.parametrize(("number", "first", "last"), [(0, 1, 4), (1, 5, 8), (2, 9, 9)])
def test_readers_go_on_behind_lost_steps(trainer, monkeypatch, number, first, last):
    def sent(cursor):
        lots = list(read_unsent_metrics(Files.at(run), cursor, 1))
        points = [point for lot in lots for point in lot.points if point.name == "step/loss"]
        return [point.step for point in points], lots[-1].cursor

    monkeypatch.setattr(tables, "ROWS_PER_FILE", 4)
    run = trainer(name="r", epochs=3).fit(helpers.learner(), helpers.loader()).path
    _, cursor = sent(ReadCursor())
    cut(f"{run}/metrics/steps/{number:06d}.parquet")
    result = trainer(name="r", epochs=5).fit(helpers.learner(), helpers.loader())
    assert f"steps {first} to {last} are missing" in result.warnings[0]
    left = [step for step in range(1, 16) if not first <= step <= last]
    assert steps_of(result) == pq.read_table(f"{run}/metrics/steps")["step"].to_pylist() == left
    assert (sent(ReadCursor())[0], sent(cursor)[0]) == (left, list(range(10, 16)))


def test_tensorboard_has_each_point_once_after_losing_its_place(trainer):
    for epochs in (1, 2):
        own = trainer(name="r", epochs=epochs, loggers=[rt.TensorBoard(every_steps=1)])
        run = own.fit(helpers.learner(), helpers.loader()).path
        cut(f"{run}/tensorboard/cursor.json")
    reader = EventAccumulator(f"{run}/tensorboard").Reload()
    assert [point.step for point in reader.Scalars("step/loss")] == list(range(1, 7))


def test_all_that_a_checkpoint_depends_on_is_on_the_disk_before_it(trainer, monkeypatch):
    synced, fsync = [], os.fsync

    def noting(descriptor):
        synced.append(os.readlink(f"/proc/self/fd/{descriptor}").partition("runs/r")[2])
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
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
    own = trainer(name="r", workers=workers, checkpoints=checkpoints)
    with pytest.raises(rt.CheckpointError, match=r"Cannot write the record of .*runs/r"):
        own.fit(helpers.learner(step=step), helpers.loader())
    (run / "metrics/steps").unlink()
    assert steps_of(own.fit(helpers.learner(), helpers.loader())) == [1, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_whose_folder_is_deleted_fails_and_leaves_the_name_free(trainer, tmp_path, workers):
    def delete(_):
        os.rename(tmp_path / "runs/r", tmp_path / "trash")

    own = trainer(name="r", workers=workers, max_steps=10**9, callbacks=[helpers.At(2, delete, 0)])
    own.checkpoints = rt.Checkpoints(every=rt.Every(steps=10**9))
    with pytest.raises(rt.CheckpointError, match="runs/r was deleted or moved while it trained"):
        own.fit(helpers.learner(), helpers.loader())
    assert steps_of(trainer(name="r").fit(helpers.learner(), helpers.loader())) == [1, 2, 3]


def test_params_that_could_not_be_read_back_are_refused(trainer, tmp_path):
    with pytest.raises(rt.ConfigError, match="params is too large"):
        trainer(params={"text": "語" * 3_000_000}).fit(helpers.learner(), helpers.loader())
    assert not (tmp_path / "runs").exists()


def test_a_mount_without_locks_takes_a_lease(trainer, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def look(_):
        seen.extend([(tmp_path / "runs/r/lease.json").exists(), rt.open_run(run).status])
        with pytest.raises(rt.ConfigError, match="another driver"):
            trainer(name="r").fit(helpers.learner(), helpers.loader())

    monkeypatch.setattr(os, "lockf", refuse)
    run, seen = tmp_path / "runs/r", []
    assert (
        trainer(name="r", callbacks=[helpers.At(1, look)])
        .fit(helpers.learner(), helpers.loader())
        .steps
        == 3
    )
    assert (seen, (run / "lease.json").exists()) == ([True, "running"], False)


@pytest.mark.parametrize("harm", ["flip", "delete", "retype"])
def test_damage_that_leaves_nothing_torn_is_told_too(trainer, harm):
    run = Path(trainer(name="r").fit(helpers.learner(), helpers.loader()).path)
    steps = run / "metrics/steps/000000.parquet"
    if harm == "flip":
        data = bytearray(steps.read_bytes())
        column = pq.read_metadata(steps).row_group(0).column(0)
        data[column.data_page_offset + column.total_compressed_size - 1] ^= 64
        steps.write_bytes(data)
    elif harm == "delete":
        steps.unlink()
    else:
        (run / "metrics/live.json").write_text('{"warnings": 0}')
    result = trainer(name="r", epochs=2).fit(helpers.learner(), helpers.loader())
    assert ["are missing" in warning for warning in result.warnings] == [True]
    assert steps_of(result) == list(range(1 if harm == "retype" else 4, 7))


def test_no_checkpoint_depends_on_the_log_or_the_locks_file(trainer, tmp_path, caplog):
    (tmp_path / "runs/r/experiment.log").mkdir(parents=True)
    purge = helpers.At(1, lambda _: (tmp_path / "runs/r/.lock").unlink())
    result = trainer(name="r", callbacks=[purge]).fit(helpers.learner(), helpers.loader())
    assert (steps_of(result), rt.open_run(result.path).checkpoint().step) == ([1, 2, 3], 3)
    assert caplog.text.count("Cannot write the record") == 1
