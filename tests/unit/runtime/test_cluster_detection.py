"""Detection of job working folders, Ray Client and a started Ray, from simulated signs."""

import socket
import sys
from pathlib import Path

import helpers
import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

import raytrainer as rt
from raytrainer.loggers.mlflow.destination import resolve_destination
from raytrainer.runtime.ray import connection, resources
from raytrainer.storage.files import Files


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder


def test_each_path_in_the_working_folder_of_a_job_is_refused(trainer, working_folder, tmp_path):
    (tmp_path / "link").symlink_to(working_folder)
    below = SubTreeFileSystem(str(working_folder), LocalFileSystem())
    for settings in (
        {"storage_path": "out/runs"},
        {"storage_path": "."},
        {"storage_path": tmp_path / "link"},
        {"storage_path": "runs", "storage_filesystem": below},
        {"loggers": [rt.MLflow("sqlite:///mlflow.db")]},
    ):
        with pytest.raises(rt.ConfigError, match="Ray will delete"):
            trainer(**settings).fit(helpers.learner(), helpers.loader())
        with pytest.raises(rt.ConfigError, match="Ray will delete"):
            trainer(**settings).sweep(lambda config: (helpers.learner(), helpers.loader()), {})
    with pytest.raises(rt.ConfigError, match=r"output: .* Ray will delete"):
        trainer().predict(helpers.learner(), helpers.loader(), output="predictions")
    assert len(trainer(storage_path="runs").predict(helpers.learner(), helpers.loader())) == 22
    assert not list(working_folder.iterdir())


def test_default_mlflow_file_outlasts_the_job_with_remote_storage(working_folder, tmp_path):
    remote = Files.at("runs", SubTreeFileSystem(str(tmp_path), LocalFileSystem()))
    assert resolve_destination(rt.MLflow(), remote).file == Path.home() / "mlflow.db"


def test_ray_client_address_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "is_connected", lambda: False)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("It must not connect"))
    monkeypatch.setattr("ray.shutdown", lambda: None)
    monkeypatch.setenv("RAY_ADDRESS", "ray://192.0.2.1:10001")
    with pytest.raises(rt.ConfigError, match="ray job submit"):
        rt.Trainer(workers=2, storage_path=tmp_path, loggers=[]).fit(
            helpers.learner(), helpers.loader()
        )


def test_started_ray_is_found_in_its_macos_location(monkeypatch):
    def read_text(path):
        assert str(path) == "/tmp/ray/ray_current_cluster"
        return f"127.0.0.1:{listener.getsockname()[1]}"

    monkeypatch.setattr(connection, "is_connected", lambda: False)
    monkeypatch.delenv("RAY_TMPDIR")
    monkeypatch.setenv("TMPDIR", "/var/folders/xy/T/")
    with socket.create_server(("127.0.0.1", 0)) as listener, monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(connection.Path, "read_text", read_text)
        assert connection.cluster_is_running()


def test_label_selector_is_read_as_ray_reads_it():
    forms = ["a", "b", "!a", "!b", "in(a, b)", "!in(a,b)"]
    actual = [resources.matches({"zone": form}, {"zone": "a"}) for form in forms]
    assert actual == [True, False, False, True, True, False]
