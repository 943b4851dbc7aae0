"""Compares the settings that may change at a resume, and logs each change with its step."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from raytrainer.checkpoint.store import StoredCheckpoint
from raytrainer.identity.comparison import Difference, Facts, are_valid_facts, digest, facts_match
from raytrainer.redaction import redact_all

# Each entry has a `step`, and the `values` that hold for the steps after it. The first entry has
# all settings, and later entries only those that changed.
SettingsLog = list[dict[str, Any]]

LIMIT_SETTINGS = ("epochs", "max_steps", "max_seconds")
STOPPING_SETTINGS = ("early_stopping", "monitor", "mode")
# The trained model does not depend on these settings, beyond rounding.
_WITHOUT_EFFECT = {
    *("workers", "device", "strategy", "deterministic", "validate_every", "checkpoints"),
    *("learner.micro_batch_size", "learner.compile", "learner.grad_checkpointing"),
    *("learner.lockstep", "learner.on_nonfinite", "limit_valid_batches"),
    *("context_parallel", "tensor_parallel"),
    # A script may record all its flags as params.
    *(f"params.{name}" for name in ("workers", "device", "storage_path", "if_exists", "progress")),
    *("params.context_parallel", "params.tensor_parallel"),
}
_KERNEL_OPTIONS = (".foreach", ".fused", ".capturable")
_PARAM_PREFIX = "params."
_MAX_PARAMS = 1000
_MAX_TEXT_LENGTH = 80


def describe_setting(value: Any) -> Any:
    """Return a setting as a JSON value, without memory addresses, which differ on every resume."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike | StoredCheckpoint) or hasattr(value, "filesystem"):
        return str(getattr(value, "path", value))
    if isinstance(value, list | tuple):
        return f"({', '.join(str(describe_setting(item)) for item in value)})"
    if is_dataclass(value) and not isinstance(value, type):
        pairs = ((f.name, getattr(value, f.name)) for f in fields(value))
        shown = (f"{name}={describe_setting(item)}" for name, item in pairs if item is not None)
        return f"{type(value).__name__}({', '.join(shown)})"
    if isinstance(value, dict | torch.device):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)


def setting_facts(settings: Mapping[str, Any], params: Mapping[str, Any] = {}) -> Facts:
    """Return a run's settings and the user's `params` as short JSON values, to compare at a resume.

    `params` are the hyperparameters that the user records with the run. Secrets are redacted, and a
    long value becomes a digest.
    """
    safe_params = redact_all(dict(params))
    safe_params = safe_params if len(safe_params) <= _MAX_PARAMS else {"*": safe_params}
    values = redact_all(dict(settings)) | {
        _PARAM_PREFIX + name: value for name, value in safe_params.items()
    }
    return {name[:_MAX_TEXT_LENGTH]: _to_fact(value) for name, value in values.items()}


def _to_fact(value: Any) -> Any:
    """Return a setting as a number or a short string, or as a digest if it is long or a dict."""
    if isinstance(value, dict) or len(str(value)) > _MAX_TEXT_LENGTH:
        return digest(value)
    is_finite = isinstance(value, int | float) and abs(value) < 1e300
    return value if is_finite else str(value)


def changed_settings(was: Facts, now: Facts) -> list[Difference]:
    """Return the settings that differ between the stored run (`was`) and this one (`now`).

    A hyperparameter that the user has recorded with the run also counts as changed if only one of
    the runs has it. Any other setting is compared only if both runs have it, since library versions
    add and remove settings.
    """
    names = [n for n in was | now if n.startswith(_PARAM_PREFIX) or (n in was and n in now)]
    pairs = ((name, was.get(name, "unset"), now.get(name, "unset")) for name in names)
    return [Difference("settings", *pair) for pair in pairs if not facts_match(*pair[1:])]


def changes_affecting_model(
    was: Facts, now: Facts, ignored: Sequence[str] = ()
) -> list[Difference]:
    """Return the settings that differ between `was` and `now` and that affect the trained model.

    The settings named in `ignored` are left out.
    """
    return [
        change
        for change in changed_settings(was, now)
        if change.name not in (*_WITHOUT_EFFECT, *ignored)
        and not change.name.endswith(_KERNEL_OPTIONS)
    ]


def is_valid_log(stored: Any) -> bool:
    """Return whether a value read from JSON is a well-formed log of a run's setting changes.

    Such a `SettingsLog` is a list of dicts, each with a `step` and the changed `values`.
    """
    return isinstance(stored, list) and all(
        isinstance(entry, dict)
        and isinstance(entry.get("step"), int)
        and are_valid_facts(entry.get("values"))
        for entry in stored
    )


def settings_history(log: SettingsLog) -> Iterator[Facts]:
    """Replay a run's log of setting changes, and yield the complete settings after each entry."""
    current: Facts = {}
    for entry in log:
        current = {k: v for k, v in (current | entry["values"]).items() if v is not None}
        yield current


def latest_settings(log: SettingsLog) -> Facts:
    """Return a run's complete current settings, by replaying its log of setting changes."""
    return [{}, *settings_history(log)][-1]


def entries_before(log: SettingsLog, step: int) -> SettingsLog:
    """Return the entries of a run's log of setting changes that affected its checkpoint at `step`.

    They are the initial settings and the changes that were made before that step.
    """
    return log[:1] + [entry for entry in log[1:] if entry["step"] < step]


def append_changes(log: SettingsLog, step: int, now: Facts) -> SettingsLog:
    """Return a run's log of setting changes, extended by how the settings `now` differ from it.

    The new entry holds for the steps after `step`, and gives None for a setting that was removed.
    If nothing differs, the log is returned unchanged.
    """
    was = latest_settings(log)
    values = {name: now.get(name) for name in was | now if was.get(name) != now.get(name)}
    return [*log, {"step": step, "values": values}] if values else log
