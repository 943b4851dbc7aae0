"""Reads back what a run has logged to MLflow."""

import uuid

import mlflow

import raytrainer as rt


def logger(server, **options):
    """Return a logger that sends every step to a new experiment on `server`."""
    return rt.MLflow(server.uri, experiment=uuid.uuid4().hex, every_steps=1, **options)


def only_run(settings):
    """Return the single MLflow run in the experiment of the logger `settings`."""
    client = mlflow.MlflowClient(settings.tracking_uri)
    experiment = client.get_experiment_by_name(settings.experiment or "raytrainer")
    (run,) = client.search_runs([experiment.experiment_id])
    return run


def points(settings, name):
    """Return the sorted (step, value) pairs of a metric of that single run."""
    client = mlflow.MlflowClient(settings.tracking_uri)
    history = client.get_metric_history(only_run(settings).info.run_id, name)
    return sorted((point.step, point.value) for point in history)


def stored_losses(path):
    """Return the (step, loss) pairs in a run's own steps table, which MLflow must match."""
    table = rt.open_run(path).steps()
    return list(zip(table["step"].to_pylist(), table["loss"].to_pylist(), strict=True))
