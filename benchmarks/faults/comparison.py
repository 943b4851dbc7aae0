"""All that a finished run has left, in a form that can be compared with the unbroken run's."""

import hashlib
import json
from itertools import zip_longest
from pathlib import Path

from faults.supervisor import BrokenPromiseError
from raytrainer.run import open_run

_TIMED = ("system/", "step/samples_per_second")  # No two runs agree on these values.
_SHARED_OUT = {"train/accuracy", "train/steps"}  # Each worker holds a share of these.


def read(run):
    """Lists by name."""
    stored = open_run(run.path)
    table = stored.steps().select(["step", "epoch", "loss", "lr", "grad_norm", "samples"])
    return {
        "status": [stored.status],
        "returned weights": list((run.folder / "weights.safetensors").read_bytes()),
        "kept steps": [each.step for each in stored.checkpoints],
        "kept weights": [
            _digest(sorted(Path(each.path).glob("model*"))) for each in stored.checkpoints
        ],
        "kept metrics": [each.metrics for each in stored.checkpoints],
        "returned history": json.loads((run.folder / "history.json").read_text()),
        "stored history": stored.history,
        "stored steps": table.to_pylist(),
        **_in_mlflow(run),
    }


def compare(found, expected, lossy):
    """`lossy`: a lost worker takes its share of the train metrics with it."""
    problems = []
    for name in sorted(found.keys() | expected.keys()):
        pairs = enumerate(zip_longest(found.get(name, []), expected.get(name, [])))
        if first := next(
            ((at, a, b) for at, (a, b) in pairs if not _same(name, a, b, lossy)), None
        ):
            problems.append("{}, at entry {}: {} instead of {}".format(name, *first))
    if problems:
        raise BrokenPromiseError("\n  ".join(["It differs from the unbroken run:", *problems]))


def _same(name, found, expected, lossy):
    if lossy and found and expected:
        if isinstance(found, dict) and set(found.get("partial", ["none"])) <= _SHARED_OUT:
            return found | {key: expected[key] for key in found["partial"]} == expected | {
                "partial": found["partial"]
            }
        if name.removeprefix("MLflow's ") in _SHARED_OUT:  # It may have been sent while partial.
            return found[0] == expected[0]
    return found == expected


def _digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _in_mlflow(run):
    from mlflow import MlflowClient

    client = MlflowClient(run.server.uri)
    experiment = client.get_experiment_by_name(run.name)
    logged = client.search_runs([experiment.experiment_id]) if experiment else []
    if (statuses := [each.info.status for each in logged]) != ["FINISHED"]:
        raise BrokenPromiseError(f"MLflow has the runs {statuses} instead of one FINISHED")
    found = {}
    for key in logged[0].data.metrics:
        points = client.get_metric_history(logged[0].info.run_id, key)
        # A reading of the machine is taken by the clock, so two can fall on one step.
        places = [p.timestamp if key.startswith("system/") else p.step for p in points]
        if len(set(places)) < len(places):
            twice = next(place for place in places if places.count(place) > 1)
            raise BrokenPromiseError(f"MLflow has {key} twice at {twice}")
        if not key.startswith(_TIMED):
            found[f"MLflow's {key}"] = sorted((point.step, point.value) for point in points)
    return found
