"""Tests runs in storage: their names, their locks, their format and their checksums."""

import json
from pathlib import Path

import helpers
import pyarrow.parquet as pq
import pytest
import storage_checks
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import load_file

import raytrainer as rt
from raytrainer.storage.files import Files


def test_transient_error_is_retried_and_a_permanent_one_is_named(trainer):
    class Flaky(MemoryFileSystem):
        def _open(self, path, mode="rb", **options):
            if "model.safetensors" in path and "w" in mode and errors:
                raise errors.pop()
            return super()._open(path, mode, **options)

    def fit(name):
        run_trainer = trainer(name=name, storage_path="/flaky", storage_filesystem=Flaky())
        return run_trainer.fit(helpers.learner(), helpers.loader())

    errors = [ConnectionResetError("reset"), TimeoutError("slow")]
    saved = rt.load_weights(helpers.linear(), fit("a").checkpoint)
    helpers.assert_close(saved, helpers.plain_loop(helpers.loader()))
    assert not errors
    errors = [PermissionError("not yours")]
    with pytest.raises(rt.CheckpointError, match=r"/flaky/b/checkpoints.*not yours"):
        fit("b")


def test_second_driver_is_refused_and_the_cli_stops_the_first(trainer, tmp_path):
    storage_checks.assert_locked_until_stopped_remotely(trainer, tmp_path)


@pytest.mark.parametrize("name", ["a'b", "[red]x", "<b>é ü", "50% #1?"])
def test_names_and_paths_are_treated_as_plain_text(trainer, tmp_path, monkeypatch, capsys, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    run_trainer = trainer(name=name, storage_path="~/my rüns", progress="plain")
    result = run_trainer.fit(helpers.learner(), helpers.loader())
    assert result.path == str(tmp_path / "my rüns" / name)
    assert f"Run {name}: " in capsys.readouterr().out
    assert f"\n{name:4}  completed" in helpers.cli_in_process("ls", "~/my rüns").stdout


def test_name_cannot_leave_the_storage_path():
    with pytest.raises(rt.ConfigError, match="name"):
        rt.Trainer(name="../x")


def test_stored_files_are_readable_without_raytrainer(trainer):
    result = trainer(epochs=2).fit(helpers.learner(), helpers.loader())
    weights = load_file(Path(result.checkpoint_path, "model.safetensors"))
    helpers.assert_close(weights, helpers.plain_loop(helpers.loader(), epochs=2))
    assert pq.read_table(Path(result.path, "metrics/steps"))["step"].to_pylist() == [*range(1, 7)]


def test_loading_refuses_an_outward_symlink_and_a_huge_manifest(trainer, tmp_path):
    folder = Path(trainer().fit(helpers.learner(), helpers.loader()).checkpoint_path)
    (folder / "model.safetensors").rename(tmp_path / "outside")
    (folder / "model.safetensors").symlink_to(tmp_path / "outside")
    with pytest.raises(rt.CheckpointError, match="leads out"):
        rt.load_weights(helpers.linear(), folder)
    (folder / "manifest.json").write_bytes(b" " * (17 << 20))
    with pytest.raises(rt.CheckpointError, match="larger than"):
        rt.load_weights(helpers.linear(), folder)


def test_newer_format_is_refused(trainer, tmp_path):
    file = Path(trainer(name="r").fit(helpers.learner(), helpers.loader()).path, "run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(rt.CheckpointError, match=r"format 99.*Upgrade"):
        rt.open_run(file.parent)
    with pytest.raises(rt.CheckpointError, match="format 99"):
        trainer(name="r").fit(helpers.learner(), helpers.loader())


@pytest.mark.parametrize("filesystem", [None, MemoryFileSystem()], ids=["local", "fsspec"])
def test_checksum_covers_each_byte_once(tmp_path, filesystem):
    storage_checks.assert_checksums_match_hashlib(Files.at(tmp_path, filesystem))
