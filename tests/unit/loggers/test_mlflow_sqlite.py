"""Tests the MLflow logger without a server, on a local SQLite file.

The oracles are MLflow's own client, the run's steps table and a plain loop.
"""

import math

import helpers
import mlflow
import pytest
import torch
from mlflow_queries import only_run, points, stored_losses

import raytrainer as rt
from raytrainer.loggers.mlflow.client import MLflowClient
from raytrainer.loggers.mlflow.destination import MLflowDestination, resolve_destination
from raytrainer.storage.files import Files


def test_default_sqlite_file_gets_metrics_params_tags_and_the_best_model(trainer, tmp_path):
    configured = trainer(
        workers=2, epochs=4, loggers=[rt.MLflow(log_model=True)], params={"a": {"b": 1}}
    )
    learner = helpers.learner(valid_step=helpers.scripted([0.5, 0.1, 0.7, 0.9]))
    result = configured.fit(learner, helpers.loader(), helpers.loader(2))
    settings = rt.MLflow(f"sqlite:///{tmp_path}/runs/mlflow.db")
    run = only_run(settings)
    assert (run.info.run_id, run.info.status) == (result.mlflow_run_id, "FINISHED")
    assert points(settings, "valid/loss") == [(3, 0.5), (6, 0.1), (9, 0.7), (12, 0.9)]
    assert points(settings, "step/loss") == stored_losses(result.path)[9:10]
    assert {"a.b": "1", "epochs": "4", "batch_size": "8"}.items() <= run.data.params.items()
    assert run.data.tags["version.raytrainer"] == rt.__version__
    assert "valid/loss" in run.data.tags["mlflow.note.content"]
    assert run.data.metrics["system/memory_mb"] > 0
    mlflow.set_tracking_uri(settings.tracking_uri)
    try:
        model = mlflow.pytorch.load_model(f"runs:/{run.info.run_id}/model")
    finally:
        mlflow.set_tracking_uri(None)
    helpers.assert_close(model, helpers.plain_loop(helpers.loader(), epochs=2))


def test_thin_image_is_uploaded_after_an_artifact_store_outage(trainer, tmp_path, monkeypatch):
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    class EndpointError(Exception):
        """Like boto3's errors, it is neither an OSError nor MLflow's configured."""

    upload, failures = LocalArtifactRepository.log_artifact, [EndpointError("no connection")]

    def failing(*args, **options):
        if failures:
            raise failures.pop()
        return upload(*args, **options)

    def step(model, batch):
        rt.context().log("strip", rt.Image(torch.rand(1, 600)))
        return helpers.mse(model, batch)

    monkeypatch.setattr(LocalArtifactRepository, "log_artifact", failing)
    trainer(loggers=[rt.MLflow()]).fit(helpers.learner(step=step), helpers.loader())
    for kind in ("png", "webp"):
        experiments = tmp_path.glob(f"runs/mlruns/**/images/*.{kind}")
        assert {path.name.split("+")[2] for path in experiments} == {"1", "2", "3"}
    assert not failures


def test_points_sent_twice_are_stored_once(tmp_path):
    client = MLflowClient(MLflowDestination(f"sqlite:///{tmp_path}/mlflow.db"), pytest.fail)
    run_id = client.api.create_run("0").info.run_id
    values = [0.5, math.nan, 3.0, 1e-300, 2.0]
    metrics = [mlflow.entities.Metric("a", v, 1000 - step, step) for step, v in enumerate(values)]
    for _ in range(2):
        client.log(run_id, "metrics", metrics)
    history = sorted(client.api.get_metric_history(run_id, "a"), key=lambda metric: metric.step)
    assert [str(metric.value) for metric in history] == list(map(str, values))


def test_hosted_servers_are_recognized_by_their_uris(tmp_path):
    storage, arn = Files.at(tmp_path), "arn:aws:sagemaker:us-west-2:1:mlflow-tracking-server/x"
    assert resolve_destination(rt.MLflow(arn), storage).tracking_uri == arn
    assert resolve_destination(rt.MLflow("databricks"), storage).experiment == "/Shared/raytrainer"
    with pytest.raises(rt.ConfigError, match="experiment='mine': Databricks takes a path"):
        resolve_destination(rt.MLflow("databricks://profile", experiment="mine"), storage)
    with pytest.raises(rt.ConfigError, match="a server's URL"):
        resolve_destination(rt.MLflow("localhost:5000"), storage)
