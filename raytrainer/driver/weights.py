"""Chooses the checkpoint whose weights `evaluate` and `predict` use."""

from __future__ import annotations

from typing import Any

from raytrainer.checkpoint.store import CheckpointStore, StoredCheckpoint, locate, newest_of
from raytrainer.control.monitor import Monitor
from raytrainer.errors import ConfigError
from raytrainer.run import Run
from raytrainer.storage import layout
from raytrainer.storage.files import Files, naming


def choose_checkpoint(
    given: Any, run: Files | None, monitor: Monitor | None, *, is_module: bool, has_init: bool
) -> StoredCheckpoint | None:
    """Return the checkpoint that `given` means, or None if the learner's own weights are meant.

    Args:
        given: The call's `checkpoint`.
        run: The trainer's run, if it has a name or has fitted.
        monitor: What `"best"` means, unless it is the run's own `monitor`.
        is_module: The learner's model is a module, which holds weights of its own.
        has_init: The learner's `init` names its weights.
    """
    if given is not None and not (isinstance(given, str) and given in ("best", "last")):
        return locate(given)
    if run is None:
        if given is None:
            return None
        raise ConfigError(
            f"checkpoint={given!r} needs the name of a run, or a fit by this trainer. Give the "
            "trainer its name, or pass the checkpoint's path."
        )
    store = CheckpointStore(run)
    if store.newest() is not None:
        return _best(run, monitor) if given == "best" else newest_of(run)
    store.check_readable(lambda step: True)
    with naming(run, "read"):
        exists = run.exists(layout.RUN)
    # A fit trains a module in place, and an `init` gives the weights from before the first fit.
    if given is None and (is_module or (has_init and not exists)):
        return None
    raise ConfigError(
        (f"The run {run} has no checkpoint" if exists else f"There is no run {run}")
        + ", so there are no trained weights. Check the name and storage_path, or pass "
        "checkpoint=. For the model as it is built, use a new trainer without a name."
    )


def _best(run: Files, monitor: Monitor | None) -> StoredCheckpoint:
    stored = Run(run)
    best = CheckpointStore(run).best(monitor, stored.history) if monitor else stored.best_checkpoint
    if best is None:
        metric = repr(monitor.metric) if monitor else "its monitor"
        raise ConfigError(
            f"checkpoint='best': no checkpoint of {run} has a value of {metric}. Fit with "
            "validation data, name another monitor, or use checkpoint='last'."
        )
    return best
