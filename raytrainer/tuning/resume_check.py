"""Refuses to resume a stored sweep whose search space, code, data or settings have changed."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import ray
from ray.tune.search.sample import Domain, Sampler
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.config import named_data, trainer_facts
from raytrainer.data.factory import build_data, make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.errors import CheckpointError
from raytrainer.identity.code import code_facts
from raytrainer.identity.comparison import (
    Difference,
    Identity,
    are_valid_facts,
    differences,
    digest,
    facts_match,
    is_valid_identity,
    mismatch_error,
)
from raytrainer.identity.data import FirstBatch, data_facts
from raytrainer.identity.learner import CODE_PART
from raytrainer.identity.settings import changes_affecting_model
from raytrainer.learner import Learner, Phase
from raytrainer.redaction import redact_all
from raytrainer.runtime.ray.job_pickling import ImportPaths, PickledJob
from raytrainer.runtime.run_dir import read_job_file
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files
from raytrainer.tuning.trial import TrialSpec, folder_name

# These attributes count as code, since `build` may return a learner that was made outside it.
_LEARNER_FIELDS = {field.name for field in (*fields(Learner), *fields(Phase))} - {
    "callbacks",
    "flops_per_token",
    "init",
    "name",
    "processor",
}


def describe_sweep(spec: TrialSpec, space: Mapping[str, Any], **search: Any) -> dict[str, Any]:
    """Return the entries of `sweep.json` that identify a sweep: its space, code and settings.

    `search` holds Tune options such as the number of samples. They are part of the identity because
    a resumed sweep uses Tune's stored values, and would ignore new ones.
    """
    values = redact_all({name: _to_json(value) for name, value in space.items()})
    identity = {
        "space": {"the list of names": ", ".join(sorted(values))}
        | {name: digest(value) for name, value in values.items()},
        "sweep": {"seed": spec.template.seed, **search},
        CODE_PART: code_facts(
            {"build": spec.build, "settings": spec.settings_fn}, words=_LEARNER_FIELDS
        ),
    }
    return {"identity": identity, "settings": trainer_facts(spec.template)}


def read_sweep_file(files: Files) -> dict[str, Any]:
    """Return the contents of a sweep's `sweep.json`, or an empty dict if the sweep is new.

    Raises `DamagedError` if the file is malformed, or is missing from a sweep that has begun.
    """
    path, document = files / layout.SWEEP, files.read_json(layout.SWEEP)
    if not document:
        if has_begun(files):
            raise DamagedError(f"{path} is missing or empty")
        return {}
    layout.check_format(document, files)
    is_described = is_valid_identity(document.get("identity")) and are_valid_facts(
        document.get("settings")
    )
    if not isinstance(document.get("id"), str) or ("identity" in document and not is_described):
        raise DamagedError(f"{path} is damaged: a value is of the wrong kind")
    return document


def has_begun(files: Files) -> bool:
    """Return whether Tune has stored any state in the sweep's folder."""
    return any(name.startswith("experiment_state") for name in files.list_names())


def check_sweep(files: Files, stored: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Raise if the stored sweep cannot be resumed, and return whether the user's code has changed.

    `stored` describes the sweep as saved in `sweep.json`, and `current` as the script now defines
    it. The search space, seed and Tune options must be the same. Once a trial has finished, so must
    the settings that affect the trained model. The user's code may differ only if it has made a
    trial fail, so that the bug can be fixed.
    """
    trials = {name: _read_trial(files / name) for name in _trial_names(files)}
    finished = [
        name
        for name, metadata in trials.items()
        if metadata.get("status") in ("completed", "early_stopped")
    ]
    changes = list(differences(stored["identity"], current["identity"]))
    code_may_change = any(
        metadata.get("failed_in_code") or (not metadata and (files / name).exists("error.txt"))
        for name, metadata in trials.items()
    )
    refused = [change for change in changes if not (code_may_change and change.part == CODE_PART)]
    if finished:
        refused += changes_affecting_model(stored["settings"], current["settings"], ["max_seconds"])
    if refused:
        raise _mismatch_error(files, refused)
    return bool(changes)


def check_data(files: Files, spec: TrialSpec, is_private_ray: bool) -> None:
    """Raise if a sweep's data has changed since its stored trials were trained.

    The user's `build` function is called on one stored trial's config, and its data is compared
    with that trial's fingerprints. The call runs in a Ray task, so that reading the data leaves the
    caller's objects unchanged.
    """
    folders = (files / name for name in _trial_names(files))
    trial = next((f for f in folders if f.exists(layout.JOB) and f.exists("params.pkl")), None)
    if trial is None:
        return
    import_paths = ImportPaths.capture(with_sources=not is_private_ray)
    on_this_node = NodeAffinitySchedulingStrategy(import_paths.node, soft=False)
    options: Any = {
        "num_cpus": 0,
        "max_retries": 0,
        "max_calls": 1,
        "scheduling_strategy": on_this_node,
    }
    task: Any = ray.remote(**options)
    try:
        stored, config = read_job_file(trial)["identity"], trial.read("params.pkl")
        changes = ray.get(
            task(_data_differences).remote(PickledJob(import_paths, *spec.pack()), config, stored)
        )
    except (ray.exceptions.RayError, CheckpointError):
        # `build` may need what only a trial has, such as a GPU. Each trial checks its own data.
        return
    if changes:
        raise _mismatch_error(files, changes)


def _data_differences(payload: PickledJob, config: bytes, stored: Identity) -> list[Difference]:
    """Return how the data that the user's `build` now gives a trial differs from `stored`.

    `stored` holds the fingerprints of the data that the trial trained on. A difference counts only
    if a second call of `build` reproduces it, so that random data is not reported.
    """
    spec: TrialSpec = payload.load()[0]
    describe = partial(_data_identity, spec, config, stored["run"]["seed"])
    changes = list(differences(stored, describe()))
    second_identity = describe() if changes else {}
    return [
        change
        for change in changes
        if facts_match(change.now, second_identity[change.part].get(change.name, {}))
    ]


def _data_identity(spec: TrialSpec, config: bytes, seed: int) -> Identity:
    """Call the user's `build` on a trial's pickled config, and fingerprint the data it returns."""
    _, train, *valid = spec.build(spec.secrets.reveal(pickle.loads(config)))
    identity = {}
    for name, source in named_data(train, valid[0] if valid else None).items():
        data = build_data(name, source, seed)
        with contextlib.closing(make_loader(name, data, seed, name == "train")) as loader:
            identity[name] = data_facts(loader, data, load_samples=True)
            if stream := FirstBatch.for_loader(loader):
                identity[name] |= stream.read_repeatable(BatchSplitter())
    return identity


def _mismatch_error(files: Files, changes: list[Difference]) -> Exception:
    """Build the error that refuses to resume a stored sweep, and lists what has changed since."""
    what = f"The sweep {files.name!r} belongs to another job"
    return mismatch_error(what, changes, "keep its stored trials and their configs")


def _trial_names(files: Files) -> list[str]:
    """List the names of the sweep's trial folders, in order."""
    return sorted(name for name in files.list_folders() if name.startswith(folder_name("")))


def _read_trial(trial: Files) -> dict[str, Any]:
    """Read a trial's `run.json`, or return an empty dict if it is missing or damaged."""
    with contextlib.suppress(CheckpointError):  # The trial repairs a damaged file.
        return layout.read_run(trial)
    return {}


def _to_json(value: Any) -> Any:
    """Convert a part of a search space into JSON data, so that it can be hashed."""
    if isinstance(value, Domain | Sampler):
        return [type(value).__name__, _to_json(vars(value))]
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return list(map(_to_json, value))
    if value is None or isinstance(value, int | float | str):
        return value
    facts = code_facts({"value": value}).items()
    return {name: f.get("words", f) if isinstance(f, dict) else f for name, f in facts}
