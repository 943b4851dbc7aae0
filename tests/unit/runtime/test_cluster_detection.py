"""Clusters that cannot run here, by the signs that they leave."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import helpers
import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

import raytrainer as rt
from raytrainer.loggers.mlflow.destination import resolve_destination
from raytrainer.runtime.ray import connection, nodes, resources
from raytrainer.storage.files import Files

KUBERAY = ["RAY_CLOUD_INSTANCE_ID", "KUBERNETES_SERVICE_HOST"]


def test_a_cluster_that_may_have_gpus_at_zero_is_never_taken_for_cpus_in_silence(
    cluster, tmp_path, monkeypatch
):
    more = resources.addable_nodes(1, KUBERAY, "")
    with pytest.raises(rt.ConfigError, match=r'no GPU now.*device="cuda"'):
        resources.plan_resources(4, "auto", [{"memory": 1}], more, is_private=False)
    assert resources.plan_resources(4, "cuda", [{"memory": 1}], more, is_private=False).gpu == 1
    assert resources.plan_resources(4, "cpu", [{"memory": 1}], more, is_private=False).warning == ""
    for name in KUBERAY:
        monkeypatch.setenv(name, "1")
    own = rt.Trainer(workers=1, storage_path=tmp_path, loggers=[], progress="none")
    (warning,) = own.fit(helpers.learner(), helpers.loader()).warnings
    assert ("This run is on CPUs" in warning, 'device="cuda"' in warning) == (True, True)


def test_nothing_is_stored_in_a_jobs_working_folder(cluster, tmp_path):
    import ray

    def fit():
        with pytest.raises(rt.ConfigError, match=r"storage_path: .* Ray will delete.*absolute"):
            rt.Trainer(workers=0, loggers=[]).fit(helpers.learner(), helpers.loader())
        own = rt.Trainer(workers=0, loggers=[], progress="none", storage_path=tmp_path)
        return os.path.exists("runs"), own.fit(helpers.learner(), helpers.loader()).warnings

    shutil.make_archive(tmp_path / "job", "zip", helpers.ROOT / "examples")
    job = ray.remote(runtime_env={"working_dir": f"file://{tmp_path}/job.zip"})(fit)
    assert ray.get(job.remote()) == (False, [])


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder


def test_each_place_in_a_jobs_working_folder_is_refused(trainer, working_folder, tmp_path):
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


def test_beside_remote_storage_mlflows_default_file_outlasts_the_job(working_folder, tmp_path):
    remote = Files.at("runs", SubTreeFileSystem(str(tmp_path), LocalFileSystem()))
    assert resolve_destination(rt.MLflow(), remote).file == Path.home() / "mlflow.db"


def test_a_client_of_another_machine_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "is_connected", lambda: False)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("It must not connect"))
    monkeypatch.setattr("ray.shutdown", lambda: None)
    monkeypatch.setenv("RAY_ADDRESS", "ray://192.0.2.1:10001")
    with pytest.raises(rt.ConfigError, match="ray job submit"):
        rt.Trainer(workers=2, storage_path=tmp_path, loggers=[]).fit(
            helpers.learner(), helpers.loader()
        )


def test_on_macos_a_started_ray_is_looked_for_where_ray_puts_it(monkeypatch):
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


def test_a_ray_that_hides_its_draining_nodes_still_trains(trainer, monkeypatch):
    monkeypatch.delattr("ray._private.state.GlobalState.get_draining_nodes")
    assert trainer(workers=2).fit(helpers.learner(), helpers.loader()).steps == 3


@pytest.mark.parametrize("path", ["~/grow.yaml", "grow.yaml"])
def test_the_autoscalers_file_is_found_by_its_command_line(cluster, tmp_path, monkeypatch, path):
    kind = {"max_workers": 3, "resources": {"CPU": 4, "GPU": 1}}
    config = {"max_workers": 3, "available_node_types": {"gpu": kind}}
    (tmp_path / "grow.yaml").write_text(json.dumps(config))
    monkeypatch.setenv("HOME", str(tmp_path))
    options = [f"--gcs-address={cluster.address}", f"--autoscaling-config={path}"]
    with helpers.python(
        "print(flush=True); input()", *options, cwd=tmp_path, stdin=subprocess.PIPE
    ) as monitor:
        monitor.stdout.readline()
        assert nodes.resolve(2, "auto", is_private=False).gpu == 1


def test_a_selector_is_read_as_ray_reads_it():
    forms = ["a", "b", "!a", "!b", "in(a, b)", "!in(a,b)"]
    found = [resources.matches({"zone": form}, {"zone": "a"}) for form in forms]
    assert found == [True, False, False, True, True, False]
