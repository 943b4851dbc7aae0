"""Chooses the checkpoint whose weights `evaluate` and `predict` use."""

from __future__ import annotations

import logging
import re
from typing import Any

from raytrainer.checkpoint.store import (
    CheckpointStore,
    StoredCheckpoint,
    locate_checkpoint,
    open_newest_checkpoint,
)
from raytrainer.control.early_stopping import Monitor
from raytrainer.errors import ConfigError
from raytrainer.run import Run
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.text import printable


def choose_checkpoint(
    given: Any, run: Files | None, monitor: Monitor | None, *, is_module: bool, has_init: bool
) -> StoredCheckpoint | None:
    """Return the checkpoint to evaluate or predict with, or None for the learner's own weights.

    Args:
        given: The `checkpoint` argument of `evaluate` or `predict`.
        run: The folder of the trainer's run, or None if the trainer has no name and no earlier fit.
        monitor: The metric and mode that decide `"best"`, or None for those stored with the run.
        is_module: Whether the learner's model is an `nn.Module` instance, not a factory.
        has_init: Whether the learner's `init` names initial weights to load.
    """
    if given is not None and not (isinstance(given, str) and given in ("best", "last")):
        return locate_checkpoint(given)
    if run is None:
        if given is None:
            return None
        raise ConfigError(
            f"checkpoint={given!r} needs the name of a run, or a fit by this trainer. Give the "
            "trainer its name, or pass the checkpoint's path."
        )
    store = CheckpointStore(run)
    if store.newest() is not None:
        return _best_checkpoint(run, monitor) if given == "best" else open_newest_checkpoint(run)
    store.check_readable(lambda step: True)
    if given is None and is_module:  # A fit trains a module in place.
        return None
    with wrap_storage_errors(run, "read"):
        run_info = layout.read_run(run)
        others = [] if run_info else run.sibling("").list_folders()
        similar = [
            n for n in others if _is_misspelt(run.name, n) and run.sibling(n).exists(layout.RUN)
        ]
    if given is None and not (run_info.get("steps") or similar):
        # A named trainer may score its model before the first fit, or one that is pretrained.
        if not has_init:
            text = f"The run {run} has no checkpoint yet, so the model is used as it is built."
            logging.getLogger("raytrainer").warning(printable(text))
        return None
    raise ConfigError(
        (f"The run {run} has no checkpoint" if run_info else f"There is no run {run}")
        + (f" (did you mean {similar[0]!r}?)" if similar else "")
        + ", so there are no trained weights. Check the name and storage_path, or pass "
        "checkpoint=. For the model as it is built, use a new trainer without a name."
    )


def _is_misspelt(given: str, stored: str) -> bool:
    """Return whether the run name `given` looks like a typo for the existing run name `stored`.

    The two may differ in case, in separators, and in one missing or moved letter. Another number or
    a replaced letter is no typo, since that is how a series of runs is named.
    """
    if re.findall(r"\d+", given) != re.findall(r"\d+", stored):
        return False
    short, long = sorted((re.sub(r"[\W_]", "", n.casefold()) for n in (given, stored)), key=len)
    if sorted(short) == sorted(long):
        return not _one_letter_deletions(short).isdisjoint(_one_letter_deletions(long))
    return len(short) > 3 and short in _one_letter_deletions(long)


def _one_letter_deletions(name: str) -> set[str]:
    """Return every string that results from deleting one character of `name`."""
    return {name[:index] + name[index + 1 :] for index in range(len(name))}


def _best_checkpoint(run: Files, monitor: Monitor | None) -> StoredCheckpoint:
    """Return the run's best checkpoint by `monitor`, or by the run's stored monitor if None.

    Raises `ConfigError` if no checkpoint has a value of the monitored metric.
    """
    stored = Run(run)
    best = CheckpointStore(run).best(monitor, stored.history) if monitor else stored.best_checkpoint
    if best is None:
        metric = repr(monitor.metric) if monitor else "its monitor"
        raise ConfigError(
            f"checkpoint='best': no checkpoint of {run} has a value of {metric}. Fit with "
            "validation data, name another monitor, or use checkpoint='last'."
        )
    return best
