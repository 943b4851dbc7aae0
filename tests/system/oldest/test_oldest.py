"""Tests the main features with the lowest version of each dependency that pyproject.toml allows."""

import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import helpers
import mlflow
import pytest
import ray.data
import ray_datasets
import torch
from cases import versions
from mlflow_queries import only_run, points, stored_losses
from packaging.version import Version
from ray import tune
from torchmetrics import MeanAbsoluteError

import raytrainer as rt
from raytrainer.data.factory import make_loader


@pytest.mark.parametrize("name", versions.DECLARED)
def test_installed_version_is_the_declared_minimum(name):
    assert Version(versions.installed(name).version) == versions.bound(name, ">=")


def test_real_nccl_has_the_methods_that_we_call():
    versions.assert_nccl_has_what_the_simulator_has()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_training_and_a_resume_match_a_plain_loop(trainer, strategy):
    versions.assert_resume_matches_a_plain_loop(trainer, strategy)


def test_torchmetrics_images_and_the_command_line_work(trainer):
    log_image = helpers.At(1, lambda context: context.log("weight", rt.Image(context.model.weight)))
    metrics = {"mae": MeanAbsoluteError()}
    result = trainer(epochs=3, callbacks=[log_image], metrics=metrics).fit(
        helpers.learner(), helpers.loader(), helpers.loader()
    )
    inputs, targets = helpers.regression().tensors
    error = (result.model(inputs) - targets).abs().mean().item()
    assert result.metrics["valid/mae"] == pytest.approx(error)
    assert list(Path(result.path).rglob("*.png"))
    shown = helpers.cli("compare", result.path)
    assert (shown.returncode, shown.stderr) == (0, "")
    assert re.search("[\u2801-\u28ff]", shown.stdout), "The chart has no braille dots"


class ComplexState(helpers.Counter):
    def state_dict(self):
        return {**super().state_dict(), "phase": torch.ones(2, dtype=torch.complex64)}


def test_fit_survives_a_kill_and_a_resume_and_logs_to_mlflow(trainer, tmp_path):
    def die(_):
        if helpers.once(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)

    settings = rt.MLflow(f"sqlite:///{tmp_path}/mlflow.db", every_steps=1, log_model=True)
    for epochs in (2, 3):
        configured = trainer(
            name="r", workers=2, epochs=epochs, loggers=[settings, rt.TensorBoard()]
        )
        configured.callbacks = [helpers.At(2, die, rank=1), ComplexState()]
        result = configured.fit(helpers.learner(), helpers.loader())
    expected = helpers.plain_loop(helpers.loader(), epochs=3)
    helpers.assert_close(result.model, expected)
    assert ((tmp_path / "died").exists(), result.metrics["train/counted"]) == (True, 8)
    assert points(settings, "step/loss") == stored_losses(result.path)
    folder = only_run(settings).info.artifact_uri
    helpers.assert_close(mlflow.pytorch.load_model(f"{folder}/model"), expected)


def test_ray_data_and_its_parquet_files_match_a_plain_loop(trainer, tmp_path):
    inputs, targets = helpers.regression(22).tensors
    rows = [{"x": x.numpy(), "y": y.numpy()} for x, y in zip(inputs, targets, strict=True)]
    configured = trainer(workers=2)
    dataset = ray.data.from_items(rows, override_num_blocks=1)
    data = rt.RayData(dataset, batch_size=22)
    learner = helpers.learner(
        step=lambda model, batch: helpers.mse(model, (batch["x"], batch["y"]))
    )
    helpers.assert_close(
        configured.fit(learner, data).model, helpers.plain_loop(helpers.loader(22, 22))
    )
    dataset.write_parquet(str(tmp_path / "rows"))
    loader = torch.utils.data.DataLoader(rt.ParquetDataset(tmp_path / "rows"), 8)
    helpers.assert_close(
        configured.fit(learner, loader).model, helpers.plain_loop(helpers.loader())
    )


def test_ray_data_survives_a_stop_a_new_worker_count_and_two_kills(trainer, pool, tmp_path):
    ray_datasets.assert_interruptions_change_nothing(trainer, tmp_path)


@pytest.mark.parametrize(
    "shuffled",
    [
        lambda files: ray.data.read_parquet(files).randomize_block_order(),
        lambda files: ray.data.read_parquet(files).random_sample(0.5),
        lambda files: ray.data.read_parquet(files, shuffle="files"),
    ],
    ids=["blocks", "sample", "files"],
)
def test_ray_data_shuffles_follow_the_run_seed(cluster, tmp_path, shuffled):
    files = ray_datasets.write_ids(tmp_path / "files", 40, files=8)
    first = ray_datasets.ids(shuffled(files), seed=1)
    assert (
        ray_datasets.ids(shuffled(files), seed=1)
        == first
        != ray_datasets.ids(shuffled(files), seed=2)
    )


def test_ray_data_fingerprint_shows_filters_but_not_shuffles(cluster, tmp_path):
    def fingerprint(folder, modulus):
        files = ray.data.read_parquet(ray_datasets.write_ids(tmp_path / folder, 30))
        filtered = (
            ray_datasets.featured(files).filter(lambda row: row["id"] % modulus).random_shuffle()
        )
        with closing(
            make_loader("train", rt.RayData(filtered, batch_size=4), modulus, True)
        ) as loader:
            return loader.fingerprint()

    assert fingerprint("one", 3) == fingerprint("two", 3) != fingerprint("three", 4)


@pytest.fixture
def one_free_cpu(warm_workers):
    """Reserve all CPUs but one, so that a second trial reuses the processes of the first."""
    cpus = ray.cluster_resources()["CPU"] - len(warm_workers.slots) - 1
    group = ray.util.placement_group([{"CPU": cpus}])
    ray.get(group.ready())
    yield
    ray.util.remove_placement_group(group)


def test_sweep_finds_the_better_learning_rate(one_free_cpu, tmp_path):
    def build(config):
        optimizer = lambda model: torch.optim.SGD(model.parameters(), config["lr"])  # noqa: E731
        return helpers.learner(optimizer=optimizer), helpers.loader(), helpers.loader()

    configured = rt.Trainer(storage_path=tmp_path, workers=1, epochs=2, progress="none")
    grid = configured.sweep(build, {"lr": tune.grid_search([0.0, 0.1])})
    assert (grid.num_errors, grid.get_best_result().config) == (0, {"lr": 0.1})
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("raytrainer").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3


def test_private_ray_requires_its_token(cluster):
    def joins(environment):
        script = (
            f"from ray._raylet import GcsClient as C; C({cluster.address!r}).internal_kv_exists"
        )
        command = [sys.executable, "-c", f"{script}(b'key', None, timeout=30)"]
        few_tries = {"RAY_py_gcs_connect_timeout_s": "5", "RAY_nums_py_gcs_reconnect_retry": "1"}
        return subprocess.run(command, env=environment | few_tries, capture_output=True)

    without_token = {name: value for name, value in os.environ.items() if "RAY_AUTH" not in name}
    assert joins(dict(os.environ)).returncode == 0
    assert b"authentication" in joins(without_token).stderr.lower()
    assert not (Path.home() / ".ray/auth_token").exists()
