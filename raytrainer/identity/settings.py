"""Compares the settings that may change at a resume, and logs each change with its step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raytrainer.identity.comparison import Difference, Facts, are_valid_facts, digest, facts_match
from raytrainer.redaction import redact_all

# Each entry has a `step`, and the `values` that hold for the steps after it. The first entry has
# all settings, and later entries only those that changed.
SettingsLog = list[dict[str, Any]]

LIMIT_SETTINGS = ("epochs", "max_steps", "max_seconds")
STOPPING_SETTINGS = ("early_stopping", "monitor", "mode")
# The trained model does not depend on these, beyond rounding.
_WITHOUT_EFFECT = {
    *("workers", "device", "strategy", "deterministic", "validate_every", "checkpoints"),
    *("learner.micro_batch_size", "learner.compile", "learner.grad_checkpointing"),
    *("learner.lockstep", "learner.on_nonfinite"),
    # A script may record all its flags as params.
    *(f"params.{name}" for name in ("workers", "device", "storage_path", "if_exists", "progress")),
}
_KERNEL_OPTIONS = (".foreach", ".fused", ".capturable")
_PARAM_PREFIX = "params."
_MAX_PARAMS = 1000
_MAX_TEXT_LENGTH = 80


def setting_facts(settings: Mapping[str, Any], params: Mapping[str, Any] = {}) -> Facts:
    """Return settings and params as short JSON values, to store and compare at a resume.

    Secrets are redacted, and a long value becomes a digest.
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

    A user's param counts as changed even if one side lacks it. Other settings do not, since they
    come and go with the versions of libraries.
    """
    names = [n for n in was | now if n.startswith(_PARAM_PREFIX) or (n in was and n in now)]
    pairs = ((name, was.get(name, "unset"), now.get(name, "unset")) for name in names)
    return [Difference("settings", *pair) for pair in pairs if not facts_match(*pair[1:])]


def changes_affecting_model(
    was: Facts, now: Facts, ignored: Sequence[str] = ()
) -> list[Difference]:
    """Return the changed settings that would give another trained model, except `ignored`."""
    return [
        change
        for change in changed_settings(was, now)
        if change.name not in (*_WITHOUT_EFFECT, *ignored)
        and not change.name.endswith(_KERNEL_OPTIONS)
    ]


def is_valid_log(stored: Any) -> bool:
    """Return whether a value read from JSON has the structure of a `SettingsLog`."""
    return isinstance(stored, list) and all(
        isinstance(entry, dict)
        and isinstance(entry.get("step"), int)
        and are_valid_facts(entry.get("values"))
        for entry in stored
    )


def settings_history(log: SettingsLog) -> Iterator[Facts]:
    """Yield the complete settings as they stood after each entry of the log."""
    current: Facts = {}
    for entry in log:
        current = {k: v for k, v in (current | entry["values"]).items() if v is not None}
        yield current


def latest_settings(log: SettingsLog) -> Facts:
    """Return the complete settings after the log's last entry."""
    return [{}, *settings_history(log)][-1]


def entries_before(log: SettingsLog, step: int) -> SettingsLog:
    """Return the logged setting changes before `step`. Later ones did not affect its checkpoint."""
    return log[:1] + [entry for entry in log[1:] if entry["step"] < step]


def append_changes(log: SettingsLog, step: int, now: Facts) -> SettingsLog:
    """Return the log with an entry for the settings that change after `step`, if any do.

    A value of None in the entry marks a setting that was removed.
    """
    was = latest_settings(log)
    values = {name: now.get(name) for name in was | now if was.get(name) != now.get(name)}
    return [*log, {"step": step, "values": values}] if values else log
