"""Defines the interface through which another trainer's checkpoint files and hooks are used."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.model.build import load_state
from raytrainer.storage.files import Files

Warn = Callable[[str], None]

WEIGHTS_ONLY = "For its weights alone, use rt.load_weights(model, path) and drop resume_from."


@dataclass(frozen=True, kw_only=True)
class ImportedWeights:
    """Holds the weights of another trainer's file, which are known to fit the model.

    Attributes:
        tensors: The state dict, under the model's names.
        versions: The modules' state dict versions, in the form of `module_versions`.
        is_complete: Whether there is a value for each of the model's tensors.
    """

    tensors: dict[str, Any]
    versions: Mapping[str, Any] | None = None
    is_complete: bool = True

    def load_into(self, layout: ModelLayout) -> None:
        """Load the weights into a model, which may have been sharded since they were matched."""
        load_state(layout.model, layout.take_all_shards(self.tensors), self.versions)


@dataclass(frozen=True, kw_only=True)
class ImportedTraining:
    """Holds the state that another trainer's file has of a training between two epochs.

    Attributes:
        weights: The model's weights.
        step: The number of finished steps.
        epoch: The number of finished epochs.
        optimizers: Each optimizer's `state_dict`.
        guards: Entries for the update guards' state, such as the fp16 loss scale.
    """

    weights: ImportedWeights
    step: int
    epoch: int
    optimizers: Sequence[Mapping[str, Any]]
    guards: dict[str, Any] = field(default_factory=dict)


class ExtraState(Protocol):
    """Saves and restores what a model keeps besides its state dict."""

    def state_dict(self, step: int, epoch: int) -> dict[str, Any]:
        """Return the state after `step` steps and in `epoch`, from 1. It is empty if there is none.

        Raises `ConfigError` if a checkpoint cannot hold the state.
        """


class CheckpointAdapter(Protocol):
    """Reads another trainer's checkpoint files, and calls a model's hooks for saving and loading.

    The model must not be sharded when a file is read for it.
    """

    def is_file(self, checkpoint: Any) -> bool:
        """Return whether an argument that names a checkpoint names such a file."""

    def read_weights(self, file: Files, model: nn.Module, warn: Warn) -> ImportedWeights:
        """Return a file's weights for `model`, or raise `ConfigError` if they do not fit."""

    def read_training(
        self, file: Files, model: nn.Module, callbacks: Sequence[Any], warn: Warn, *, new_data: bool
    ) -> ImportedTraining:
        """Return a file's training state, or raise `ConfigError` if it cannot be continued.

        The run's `callbacks` get their part of it. With `new_data`, an unfinished epoch restarts.
        """

    def extra_state(self, layout: ModelLayout) -> ExtraState:
        """Return the object that saves the extra state of a model that has just been built."""

    def load_extra_state(self, model: nn.Module, state: Mapping[str, Any] | None) -> None:
        """Give a model, which has its weights, what `ExtraState.state_dict` has returned."""
