"""Starts a fit, an evaluation or a prediction from another trainer's checkpoint file.

Every rank reads the whole file, and takes its own shards of it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from raytrainer.data.resume.saved_position import LoaderState
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.distributed.read_sync import sync_reads
from raytrainer.errors import ConfigError
from raytrainer.model.checkpoint_adapter import WEIGHTS_ONLY, ImportedTraining
from raytrainer.state.train_state import TrainState
from raytrainer.storage.files import Files
from raytrainer.train.error_sync import ErrorSync

T = TypeVar("T")

# A newer torch may have added options to an optimizer, but these tell its classes apart.
_SETTINGS = frozenset(
    {"alpha", "amsgrad", "betas", "eps", "lr_decay", "momentum_decay", "nesterov", "rho"}
)


def sync_read(
    read: Callable[[], T], file: Files, layout: ModelLayout, world: ProcessGroup, errors: ErrorSync
) -> T:
    """Return `read()`, which reads `file` for the model of `layout`. This is a collective.

    The layout and the optimizers know the parameters already, so the model must keep them.
    """
    parameters, results = list(layout.model.parameters()), []
    with sync_reads(world), errors.capturing():
        results.append(read())
        if list(map(id, layout.model.parameters())) != list(map(id, parameters)):
            raise ConfigError(
                f"The model replaces parameters while it loads {file}. Build it with those "
                "parameters, or pass the file as init or to rt.load_weights."
            )
    errors.sync_errors()
    return results[0]


def load_training(
    imported: ImportedTraining, state: TrainState, parallel: DataParallel, where: str
) -> None:
    """Give a state with new optimizers the imported counters and optimizer state."""
    progress, optimizers = state.progress, state.optimizers.optimizers
    progress.step = progress.updates = progress.validated = imported.step
    progress.epoch = imported.epoch
    state.loader.restore_state(LoaderState(first_epoch=imported.epoch))
    for guards in state.phases.guards:
        guards.load_state_dict(imported.guards)
    if len(imported.optimizers) != len(optimizers):
        raise ConfigError(
            f"Cannot resume {where}: it has the state of {len(imported.optimizers)} optimizers, "
            f"and this run has {len(optimizers)}. {WEIGHTS_ONLY}"
        )
    for optimizer, saved in zip(optimizers, imported.optimizers, strict=True):
        if problem := _mismatch(optimizer, saved):
            raise ConfigError(f"Cannot resume {where}: {problem}. {WEIGHTS_ONLY}")
        _load_optimizer(optimizer, saved, parallel)


def _mismatch(optimizer: Any, saved: Mapping[str, Any]) -> str | None:
    """Return how an optimizer differs from the one whose `state_dict` is `saved`, if it does."""
    kind, groups = type(optimizer).__name__, saved.get("param_groups", ())
    sizes = [[len(group["params"]) for group in side] for side in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        return f"its optimizer has groups of {sizes[0]} parameters, and {kind} has {sizes[1]}"
    if groups and (unknown := sorted(_SETTINGS & (groups[0].keys() ^ optimizer.param_groups[0]))):
        return f"its optimizer is no {kind}, since only one of the two has {unknown[0]}"
    return None


def _load_optimizer(optimizer: Any, saved: Mapping[str, Any], parallel: DataParallel) -> None:
    """Load this rank's share of an optimizer's `state_dict`."""
    indices: Sequence[Any] = [index for group in saved["param_groups"] for index in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    by_index = dict(zip(indices, parameters, strict=True))
    share = {
        index: parallel.layout.take_shard(by_index.get(index), value)
        for index, value in saved["state"].items()
        if index not in by_index or parallel.owns(by_index[index])
    }
    optimizer.load_state_dict(copy.deepcopy({**saved, "state": share}))
