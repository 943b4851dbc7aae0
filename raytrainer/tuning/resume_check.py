"""Check that a stored sweep is this job's before it is continued."""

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
from raytrainer.data.factory import built, make_feed
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.errors import CheckpointError
from raytrainer.identity.code import code_facts
from raytrainer.identity.data import FirstBatch, data_facts
from raytrainer.identity.facts import Difference, Identity, agree, differences, digest, refusal
from raytrainer.identity.learner import CODE
from raytrainer.identity.settings import decisive_changes
from raytrainer.learner import Learner, Phase
from raytrainer.redaction import redact_all
from raytrainer.runtime.ray.job_pickling import ImportPaths, PickledJob
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.tuning.trial import TrialSpec, folder_name

# `build` may return a learner that was made outside it.
_LEARNER_FIELDS = {each.name for kind in (Learner, Phase) for each in fields(kind)} - {
    "init",
    "name",
}


def describe_sweep(recipe: TrialSpec, space: Mapping[str, Any], **search: Any) -> dict[str, Any]:
    """Return the keys of `sweep.json` that identify the sweep.

    Tune restores its own copy of what is in `search`, such as the number of samples.
    """
    values = redact_all({name: _plain(value) for name, value in space.items()})
    identity = {
        "space": {"the list of names": ", ".join(sorted(values))}
        | {name: digest(value) for name, value in values.items()},
        "sweep": {"seed": recipe.template.seed, **search},
        CODE: code_facts({"build": recipe.build, "settings": recipe.vary}, words=_LEARNER_FIELDS),
    }
    return {"identity": identity, "settings": trainer_facts(recipe.template)}


def check_sweep(files: Files, stored: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Refuse another job's sweep. Return whether its code has been mended after a failure."""
    trials = {name: _about(files / name) for name in _trial_names(files)}
    over = [
        n for n, about in trials.items() if about.get("status") in ("completed", "early_stopped")
    ]
    found = list(differences(stored["identity"], now["identity"]))
    may_mend = any(
        about.get("failed_in_code") or (not about and (files / name).exists("error.txt"))
        for name, about in trials.items()
    )
    refused = [each for each in found if not (may_mend and each.part == CODE)]
    if over:
        refused += decisive_changes(stored["settings"], now["settings"], ["max_seconds"])
    if refused:
        raise _refusal(files, refused)
    return bool(found)


def check_data(files: Files, recipe: TrialSpec, own_ray: bool) -> None:
    """Refuse a sweep if `build` now gives other data for a stored trial's config.

    A Ray task calls `build`, so that reading the data leaves the caller's objects as they are.
    """
    folders = (files / name for name in _trial_names(files))
    trial = next((f for f in folders if f.exists(layout.JOB) and f.exists("params.pkl")), None)
    if trial is None:
        return
    origin = ImportPaths.here(with_sources=not own_ray)
    here = NodeAffinitySchedulingStrategy(origin.node, soft=False)
    options: Any = {"num_cpus": 0, "max_retries": 0, "max_calls": 1, "scheduling_strategy": here}
    task: Any = ray.remote(**options)
    try:
        stored, config = trial.read_json(layout.JOB)["identity"], trial.read("params.pkl")
        found = ray.get(
            task(_other_data).remote(PickledJob(origin, *recipe.packed()), config, stored)
        )
    except (ray.exceptions.RayError, CheckpointError):
        return  # It may need what only a trial has, such as a GPU. Each trial checks its own data.
    if found:
        raise _refusal(files, found)


def _other_data(payload: PickledJob, config: bytes, stored: Identity) -> list[Difference]:
    """Return the differences that come again in a second call of `build`. Others are random."""
    recipe: TrialSpec = payload.open()[0]
    describe = partial(_data_identity, recipe, config, stored["run"]["seed"])
    found = list(differences(stored, describe()))
    again = describe() if found else {}
    return [each for each in found if agree(each.now, again[each.part].get(each.name, {}))]


def _data_identity(recipe: TrialSpec, config: bytes, seed: int) -> Identity:
    _, train, *valid = recipe.build(recipe.secrets.reveal(pickle.loads(config)))
    found = {}
    for name, source in named_data(train, valid[0] if valid else None).items():
        data = built(name, source, seed)
        with contextlib.closing(make_feed(name, data, seed, name == "train")) as feed:
            found[name] = data_facts(feed, data, loads=True)
            if stream := FirstBatch.of(feed):
                found[name] |= stream.read_repeatable(BatchSplitter())
    return found


def _refusal(files: Files, found: list[Difference]) -> Exception:
    what = f"The sweep {files.name!r} belongs to another job"
    return refusal(what, found, "keep its stored trials and their configs")


def _trial_names(files: Files) -> list[str]:
    return sorted(name for name in files.folders() if name.startswith(folder_name("")))


def _about(trial: Files) -> dict[str, Any]:
    with contextlib.suppress(CheckpointError):  # The trial repairs a damaged file.
        return layout.read_run(trial)
    return {}


def _plain(value: Any) -> Any:
    """Return a part of a search space as JSON data."""
    if isinstance(value, Domain | Sampler):
        return [type(value).__name__, _plain(vars(value))]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if value is None or isinstance(value, int | float | str):
        return value
    facts = code_facts({"value": value}).items()
    return {name: f.get("words", f) if isinstance(f, dict) else f for name, f in facts}
