"""Detection of autoscalers, job working folders and draining nodes on a real Ray."""

import json
import os
import shutil
import subprocess

import helpers
import pytest

import raytrainer as rt
from raytrainer.runtime.ray import nodes, resources

KUBERAY = ["RAY_CLOUD_INSTANCE_ID", "KUBERNETES_SERVICE_HOST"]


def test_cluster_that_may_scale_up_gpus_is_never_silently_used_as_cpus(
    cluster, tmp_path, monkeypatch
):
    growth = resources.addable_nodes(1, KUBERAY, "")
    with pytest.raises(rt.ConfigError, match=r'no GPU now.*device="cuda"'):
        resources.plan_resources(4, "auto", [{"memory": 1}], growth, is_private=False)
    assert resources.plan_resources(4, "cuda", [{"memory": 1}], growth, is_private=False).gpu == 1
    assert (
        resources.plan_resources(4, "cpu", [{"memory": 1}], growth, is_private=False).warning == ""
    )
    for name in KUBERAY:
        monkeypatch.setenv(name, "1")
    runner = rt.Trainer(workers=1, storage_path=tmp_path, loggers=[], progress="none")
    (warning,) = runner.fit(helpers.learner(), helpers.loader()).warnings
    assert ("This run is on CPUs" in warning, 'device="cuda"' in warning) == (True, True)


def test_nothing_is_stored_in_the_working_folder_of_a_job(cluster, tmp_path):
    import ray

    def fit():
        with pytest.raises(rt.ConfigError, match=r"storage_path: .* Ray will delete.*absolute"):
            rt.Trainer(workers=0, loggers=[]).fit(helpers.learner(), helpers.loader())
        runner = rt.Trainer(workers=0, loggers=[], progress="none", storage_path=tmp_path)
        return os.path.exists("runs"), runner.fit(helpers.learner(), helpers.loader()).warnings

    shutil.make_archive(tmp_path / "job", "zip", helpers.ROOT / "examples")
    job = ray.remote(runtime_env={"working_dir": f"file://{tmp_path}/job.zip"})(fit)
    assert ray.get(job.remote()) == (False, [])


def test_ray_without_a_query_for_draining_nodes_still_trains(trainer, monkeypatch):
    monkeypatch.delattr("ray._private.state.GlobalState.get_draining_nodes")
    assert trainer(workers=2).fit(helpers.learner(), helpers.loader()).steps == 3


@pytest.mark.parametrize("path", ["~/grow.yaml", "grow.yaml"])
def test_autoscaler_config_is_found_by_its_command_line(cluster, tmp_path, monkeypatch, path):
    node_type = {"max_workers": 3, "resources": {"CPU": 4, "GPU": 1}}
    config = {"max_workers": 3, "available_node_types": {"gpu": node_type}}
    (tmp_path / "grow.yaml").write_text(json.dumps(config))
    monkeypatch.setenv("HOME", str(tmp_path))
    options = [f"--gcs-address={cluster.address}", f"--autoscaling-config={path}"]
    with helpers.python(
        "print(flush=True); input()", *options, cwd=tmp_path, stdin=subprocess.PIPE
    ) as monitor:
        monitor.stdout.readline()
        assert nodes.resolve(2, "auto", is_private=False).gpu == 1
