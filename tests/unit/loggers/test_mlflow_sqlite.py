"""Tests the MLflow logger without a server, on a local SQLite file.

The oracles are MLflow's own client, the run's steps table and a plain loop.
"""

import helpers
import mlflow
import pytest
from mlflow_queries import only_run, points, stored_losses

import raytrainer as rt
from raytrainer.loggers.mlflow.destination import resolve_destination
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


def test_hosted_servers_are_recognized_by_their_uris(tmp_path):
    storage, arn = Files.at(tmp_path), "arn:aws:sagemaker:us-west-2:1:mlflow-tracking-server/x"
    assert resolve_destination(rt.MLflow(arn), storage).tracking_uri == arn
    assert resolve_destination(rt.MLflow("databricks"), storage).experiment == "/Shared/raytrainer"
    with pytest.raises(rt.ConfigError, match="experiment='mine': Databricks takes a path"):
        resolve_destination(rt.MLflow("databricks://profile", experiment="mine"), storage)
    with pytest.raises(rt.ConfigError, match="a server's URL"):
        resolve_destination(rt.MLflow("localhost:5000"), storage)
