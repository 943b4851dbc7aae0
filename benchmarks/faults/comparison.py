"""Reads the results of a finished run, and compares them with those of a fault-free run."""

import hashlib
import json
from itertools import zip_longest
from pathlib import Path

from faults.supervisor import CheckFailedError
from raytrainer.run import open_run

_TIMING_METRICS = ("system/", "step/samples_per_second")  # No two runs agree on these values.
_PER_RANK_METRICS = {"train/accuracy", "train/steps"}  # Each worker holds a part.


def read_results(run):
    """Return everything that a finished run returned, stored and logged, as lists by name."""
    stored = open_run(run.path)
    table = stored.steps().select(["step", "epoch", "loss", "lr", "grad_norm", "samples"])
    return {
        "status": [stored.status],
        "returned weights": list((run.folder / "weights.safetensors").read_bytes()),
        "kept steps": [checkpoint.step for checkpoint in stored.checkpoints],
        "kept weights": [
            _digest(sorted(Path(checkpoint.path).glob("model*")))
            for checkpoint in stored.checkpoints
        ],
        "kept metrics": [checkpoint.metrics for checkpoint in stored.checkpoints],
        "returned history": json.loads((run.folder / "history.json").read_text()),
        "stored history": stored.history,
        "stored steps": table.to_pylist(),
        **_read_mlflow(run),
    }


def compare(actual, expected, allow_partial):
    """Raise `CheckFailedError` with the first mismatch in each list of results that differs.

    With `allow_partial`, train metrics may lack the part that a lost worker had accumulated.
    """
    problems = []
    for name in sorted(actual.keys() | expected.keys()):
        pairs = enumerate(zip_longest(actual.get(name, []), expected.get(name, [])))
        if mismatch := next(
            ((index, a, b) for index, (a, b) in pairs if not _matches(name, a, b, allow_partial)),
            None,
        ):
            problems.append("{}, at entry {}: {} instead of {}".format(name, *mismatch))
    if problems:
        raise CheckFailedError(
            "\n  ".join(["The run differs from its fault-free reference:", *problems])
        )


def _matches(name, actual, expected, allow_partial):
    """Return whether two entries of the list `name` are equal, apart from allowed partials."""
    if allow_partial and actual and expected:
        if isinstance(actual, dict) and set(actual.get("partial", ["none"])) <= _PER_RANK_METRICS:
            return actual | {key: expected[key] for key in actual["partial"]} == expected | {
                "partial": actual["partial"]
            }
        if name.removeprefix("MLflow's ") in _PER_RANK_METRICS:  # MLflow's value may be partial.
            return actual[0] == expected[0]
    return actual == expected


def _digest(paths):
    """Return the SHA-256 of the files' concatenated contents."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _read_mlflow(run):
    """Return the run's MLflow metrics, checking that it finished and has no point twice."""
    from mlflow import MlflowClient

    client = MlflowClient(run.server.uri)
    experiment = client.get_experiment_by_name(run.name)
    mlflow_runs = client.search_runs([experiment.experiment_id]) if experiment else []
    if (statuses := [mlflow_run.info.status for mlflow_run in mlflow_runs]) != ["FINISHED"]:
        raise CheckFailedError(f"MLflow has the runs {statuses} instead of one FINISHED")
    series = {}
    for key in mlflow_runs[0].data.metrics:
        points = client.get_metric_history(mlflow_runs[0].info.run_id, key)
        # System metrics are sampled on a timer, so two can fall on one step.
        positions = [p.timestamp if key.startswith("system/") else p.step for p in points]
        if len(set(positions)) < len(positions):
            duplicate = next(position for position in positions if positions.count(position) > 1)
            raise CheckFailedError(f"MLflow has {key} twice at {duplicate}")
        if not key.startswith(_TIMING_METRICS):
            series[f"MLflow's {key}"] = sorted((point.step, point.value) for point in points)
    return series
