"""What the MLflow logger stores in a SQLite file when it has to send something again.

The representative cases are in tests/unit/loggers/test_mlflow_sqlite.py.
"""

import math

import helpers
import mlflow
import pytest
import torch

import raytrainer as rt
from raytrainer.loggers.mlflow.client import MLflowClient
from raytrainer.loggers.mlflow.destination import MLflowDestination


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
