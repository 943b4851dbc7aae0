"""The settings that may change at a resume, and the record of each change with its step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raytrainer.identity.facts import Difference, Facts, agree, digest
from raytrainer.redaction import redact_all

# Each entry has a `step`, and the `values` that hold for the steps after it. The first has all.
SettingsLog = list[dict[str, Any]]

LIMITS = ("epochs", "max_steps", "max_seconds")
STOPPING = ("early_stopping", "monitor", "mode")
# The trained model does not depend on these, beyond rounding.
_WITHOUT_EFFECT = {
    *("workers", "device", "strategy", "deterministic", "validate_every", "checkpoints"),
    *("learner.micro_batch_size", "learner.compile", "learner.grad_checkpointing"),
    *("learner.lockstep", "learner.on_nonfinite"),
    # A script may record all its flags as params.
    *(f"params.{name}" for name in ("workers", "device", "storage_path", "if_exists", "progress")),
}
_KERNELS = (".foreach", ".fused", ".capturable")
_PARAM = "params."
_PARAMS = 1000
_TEXT = 80


def setting_facts(settings: Mapping[str, Any], params: Mapping[str, Any] = {}) -> Facts:
    """Return settings and params as facts, without secrets. A long value becomes a digest."""
    own = redact_all(dict(params))
    own = own if len(own) <= _PARAMS else {"*": own}
    found = redact_all(dict(settings)) | {_PARAM + name: value for name, value in own.items()}
    return {name[:_TEXT]: _fact(value) for name, value in found.items()}


def _fact(value: Any) -> Any:
    if isinstance(value, dict) or len(str(value)) > _TEXT:
        return digest(value)
    is_finite = isinstance(value, int | float) and abs(value) < 1e300
    return value if is_finite else str(value)


def changes(was: Facts, now: Facts) -> list[Difference]:
    """Return the settings that differ. Only a param counts when one side lacks it.

    The others come and go with the versions of libraries.
    """
    names = [n for n in was | now if n.startswith(_PARAM) or (n in was and n in now)]
    pairs = ((name, was.get(name, "unset"), now.get(name, "unset")) for name in names)
    return [Difference("settings", *pair) for pair in pairs if not agree(*pair[1:])]


def decisive_changes(was: Facts, now: Facts, besides: Sequence[str] = ()) -> list[Difference]:
    """Return the changes that would have given another model, apart from those named."""
    return [
        each
        for each in changes(was, now)
        if each.name not in (*_WITHOUT_EFFECT, *besides) and not each.name.endswith(_KERNELS)
    ]


def versions(log: SettingsLog) -> Iterator[Facts]:
    """Yield all the settings after each entry."""
    current: Facts = {}
    for entry in log:
        current = {k: v for k, v in (current | entry["values"]).items() if v is not None}
        yield current


def latest(log: SettingsLog) -> Facts:
    return [{}, *versions(log)][-1]


def before(log: SettingsLog, step: int) -> SettingsLog:
    """Return the entries that led to a step. The later ones left nothing in its checkpoint."""
    return log[:1] + [entry for entry in log[1:] if entry["step"] < step]


def extended(log: SettingsLog, step: int, now: Facts) -> SettingsLog:
    """Return the log with what changes after this step. `None` marks a setting that is gone."""
    was = latest(log)
    values = {name: now.get(name) for name in was | now if was.get(name) != now.get(name)}
    return [*log, {"step": step, "values": values}] if values else log
