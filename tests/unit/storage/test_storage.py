"""Runs on a disk and on a real S3 server: their names, their claims and their format."""

import hashlib
import json
import random
import threading
from pathlib import Path

import helpers
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file

import raytrainer as rt
from raytrainer.storage import lock
from raytrainer.storage.files import CHUNK_BYTES, Files


def test_a_run_on_s3_resumes_and_keeps_no_password(trainer, s3):
    for callbacks in ([helpers.stop_at(4)], []):
        own = trainer(name="r", storage_path=s3, workers=2, epochs=3, callbacks=callbacks)
        result = own.fit(helpers.learner(), helpers.loader(), helpers.loader())
    expected = helpers.plain_loop(helpers.loader(), epochs=3)
    helpers.assert_close(rt.load_weights(helpers.linear(), result.checkpoint), expected)
    run = rt.open_run(result.path)
    assert (run.history, [each.step for each in run.checkpoints]) == (result.history, [6, 9])
    files = Files.at(s3)
    found = files.fs.get_file_info(pafs.FileSelector(files.root, recursive=True))
    data = b"".join(files.fs.open_input_stream(f.path).read() for f in found if f.is_file)
    assert (b"Run ended as completed" in data, b"s3-password" in data) == (True, False)


def test_a_passing_error_is_retried_and_a_lasting_one_named(trainer):
    from fsspec.implementations.memory import MemoryFileSystem

    class Flaky(MemoryFileSystem):
        def _open(self, path, mode="rb", **options):
            if "model.safetensors" in path and "w" in mode and errors:
                raise errors.pop()
            return super()._open(path, mode, **options)

    def fit(name):
        own = trainer(name=name, storage_path="/flaky", storage_filesystem=Flaky())
        return own.fit(helpers.learner(), helpers.loader())

    errors = [ConnectionResetError("reset"), TimeoutError("slow")]
    saved = rt.load_weights(helpers.linear(), fit("a").checkpoint)
    helpers.assert_close(saved, helpers.plain_loop(helpers.loader()))
    assert not errors
    errors = [PermissionError("not yours")]
    with pytest.raises(rt.CheckpointError, match=r"/flaky/b/checkpoints.*not yours"):
        fit("b")


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_second_driver_is_refused_and_stop_works_from_afar(trainer, request, tmp_path, where):
    storage = request.getfixturevalue("s3") if where == "s3" else tmp_path
    began, results = threading.Event(), []
    own = trainer(name="r", storage_path=storage, max_steps=10**9)
    own.callbacks = [helpers.At(1, lambda _: began.set())]
    endless = rt.Shards(lambda _: iter(lambda: helpers.regression(2)[:], None))
    thread = threading.Thread(target=lambda: results.append(own.fit(helpers.learner(), endless)))
    thread.start()
    try:
        helpers.wait_until(began.is_set)
        with pytest.raises(rt.ConfigError, match="another driver"):
            trainer(name="r", storage_path=storage).fit(helpers.learner(), endless)
        done = helpers.cli("stop", (Files.at(storage) / "r").uri)
    finally:
        own.interrupter.stop("the test is over")
        thread.join()
    assert done.stdout == f"r: interrupted, saved at step {results[0].steps:,}\n"
    assert results[0].reason == "raytrainer stop"


def test_a_dead_drivers_lease_lapses(trainer, s3, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    (Files.at(s3) / "r").write_json(lock.LEASE, {"owner": "a dead driver", "time": 1e12})
    assert trainer(name="r", storage_path=s3).fit(helpers.learner(), helpers.loader()).steps == 3


@pytest.mark.parametrize("name", ["a'b", "[red]x", "<b>é ü", "50% #1?"])
def test_names_and_paths_stay_text(trainer, tmp_path, monkeypatch, capsys, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    own = trainer(name=name, storage_path="~/my rüns", progress="plain")
    result = own.fit(helpers.learner(), helpers.loader())
    assert result.path == str(tmp_path / "my rüns" / name)
    assert f"Run {name}: " in capsys.readouterr().out
    assert f"\n{name:4}  completed" in helpers.cli("ls", "~/my rüns").stdout


def test_a_name_cannot_leave_the_storage():
    with pytest.raises(rt.ConfigError, match="name"):
        rt.Trainer(name="../x")


def test_the_files_are_read_without_raytrainer(trainer):
    result = trainer(epochs=2).fit(helpers.learner(), helpers.loader())
    weights = load_file(Path(result.checkpoint_path, "model.safetensors"))
    helpers.assert_close(weights, helpers.plain_loop(helpers.loader(), epochs=2))
    assert pq.read_table(Path(result.path, "metrics/steps"))["step"].to_pylist() == [*range(1, 7)]


def test_loading_follows_no_link_out_and_refuses_a_huge_manifest(trainer, tmp_path):
    folder = Path(trainer().fit(helpers.learner(), helpers.loader()).checkpoint_path)
    (folder / "model.safetensors").rename(tmp_path / "outside")
    (folder / "model.safetensors").symlink_to(tmp_path / "outside")
    with pytest.raises(rt.CheckpointError, match="leads out"):
        rt.load_weights(helpers.linear(), folder)
    (folder / "manifest.json").write_bytes(b" " * (17 << 20))
    with pytest.raises(rt.CheckpointError, match="larger than"):
        rt.load_weights(helpers.linear(), folder)


def test_a_newer_format_is_refused(trainer, tmp_path):
    file = Path(trainer(name="r").fit(helpers.learner(), helpers.loader()).path, "run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(rt.CheckpointError, match=r"format 99.*Upgrade"):
        rt.open_run(file.parent)
    with pytest.raises(rt.CheckpointError, match="format 99"):
        trainer(name="r").fit(helpers.learner(), helpers.loader())


@pytest.mark.parametrize("where", ["local", "s3", "fsspec"])
def test_a_checksum_covers_each_byte_once(request, tmp_path, where):
    from fsspec.implementations.memory import MemoryFileSystem

    path = request.getfixturevalue("s3") if where == "s3" else tmp_path
    files = Files.at(path, MemoryFileSystem() if where == "fsspec" else None)
    for size in (0, 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 5):
        files.write("f", data := random.Random(size).randbytes(size))
        assert files.sha256("f") == hashlib.sha256(data).hexdigest()
