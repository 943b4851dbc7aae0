"""Implements `Learner.init`, which fills in the weights of a model built on the meta device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.model import adapters, pretrained, ties
from raytrainer.model.build import load_state, plain_name
from raytrainer.model.checkpoint_adapter import CheckpointAdapter
from raytrainer.model.meta_build import LOADED_VALUE
from raytrainer.model.weight_files import StoredWeights, WeightSource, is_imported, open_weights
from raytrainer.model.weight_matching import Match, match_weights
from raytrainer.serialization.deferred_tensor import DeferredTensor
from raytrainer.storage.files import Files
from raytrainer.text import join_names
from raytrainer.utils import validation
from raytrainer.utils.seeding import preserve_rng_state, seed_everything

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class MetaInitializer:
    """Initializes a model that was built without weights, from an init function or from files.

    All ranks must call `adapt`, `place` and `read`, in that order.

    Attributes:
        source: The init function, the source of the weights, or None for no initialization.
        seed: The seed under which an init function runs, and new heads and adapters are drawn.
        adapter: Reads another trainer's file, and restores a checkpoint's extra state.
        via_driver: Gives access to files that exist only on the driver's disk.
        note: Shows a message to the user.
    """

    source: WeightSource | Callable[[nn.Module], Any] | None
    seed: int
    adapter: CheckpointAdapter
    via_driver: Callable[[Files], Files] = lambda files: files
    note: Callable[[str], None] = lambda text: None

    @property
    def reads_files(self) -> bool:
        """Return whether the initial weights come from files."""
        return isinstance(self.source, WeightSource)

    def adapt(self, model: nn.Module, trained: Files | None = None) -> None:
        """Make a newly built transformers model what `from_pretrained` gives, except for values.

        That concerns its ties, its dtypes, its name and its generation config, so call this before
        the model has a layout or an optimizer. If the files are gone, the run or the checkpoint
        `trained` stands in for them. Another trainer's file is loaded here, with its values, since
        the model's hook for that may replace parameters. This is no collective.
        """
        if not isinstance(source := self.source, WeightSource):
            return
        if source.is_imported:
            if (file := self._reach(source.files)).exists() or trained is None:
                weights = self.adapter.read_weights(file, model, self.note)
                weights.load_into(ModelLayout(model, _CPU))
            return
        parts = list(pretrained.transformers_models(model).values())
        if not (parts or adapters.unsaved_buffers(model)):
            return
        for part in parts:
            pretrained.adopt_dtypes(part)
        with preserve_rng_state(_CPU):
            try:
                stored, match = self._match(ModelLayout(model, _CPU), source, None)
            except (CheckpointError, ConfigError) as error:
                if trained is None:
                    raise
                try:
                    stand_in = WeightSource(trained, source.name)
                    stored, match = self._match(ModelLayout(model, _CPU), stand_in, None)
                except (CheckpointError, ConfigError):
                    raise error from None
            ties.untie(model, _named_like(match, model), match.values, source.name)
            _fill_unsaved_buffers(model, match, stored)
        if len(parts) == 1:
            pretrained.adopt_generation_config(parts[0], stored.generation_config)
            if match.conversion_steps is not None:
                parts[0]._weight_conversions = match.conversion_steps
                pretrained.adopt_name(model, parts[0], source.name)

    def place(self, model_layout: ModelLayout, mesh: Mesh) -> None:
        """Move or shard the model onto its devices, and run the init function if there is one.

        The init function runs even on a resume, since it may fill tensors that no checkpoint holds.
        """
        model_layout.place(mesh)
        if callable(self.source):
            seed_everything(self.seed)
            with model_layout.unsharded(), torch.no_grad():
                self.source(model_layout.model)
            model_layout.sync_shards()
            model_layout.check_unchanged()
            _check_filled(model_layout.model)

    def read(self, model_layout: ModelLayout, world: ProcessGroup | None = None) -> None:
        """Load the model's initial weights from the files that `Learner.init` names, if any.

        This is a collective of `world`, if given, whose ranks first check a checkpoint's files for
        damage. A caller that resumes from a checkpoint with all the weights need not call this.
        """
        if not isinstance(source := self.source, WeightSource):
            return
        if not source.is_imported:
            weights, stored = self._initial_state(model_layout, world or ProcessGroup())
            load_state(model_layout.model, model_layout.take_all_shards(weights))
            _check_filled(model_layout.model)
            self.adapter.load_extra_state(model_layout.model, stored.extra_state)
        elif not self._reach(source.files).exists():  # Otherwise `adapt` has loaded it.
            validation.refuse("init", source.name, "there is no such file")

    def initial_weights(self, model_layout: ModelLayout, world: ProcessGroup) -> dict[str, Any]:
        """Return the state dict that `read` loads, whose large tensors are still unread.

        Of tied tensors, it has one name. This is a collective of `world`.
        """
        return {} if is_imported(self.source) else self._initial_state(model_layout, world)[0]

    def _initial_state(
        self, model_layout: ModelLayout, world: ProcessGroup
    ) -> tuple[dict[str, Any], StoredWeights]:
        """Return the result of `initial_weights`, and the opened files that it comes from."""
        source = self.source
        assert isinstance(source, WeightSource)
        model, (stored, match) = model_layout.model, self._match(model_layout, source, world)
        ties.check_ties(_named_like(match, model), match.values, source.name)
        values = _with_adapters(model, match.values, stored) if match.is_base else match.values
        current = model.state_dict(keep_vars=True)
        if match.new:
            self.note(f"New, since {source.name} has no such weights: {join_names(match.new)}")
        if match.unused:
            self.note(f"The model has no use for {join_names(match.unused)} in {source.name}")
        by_tensor: dict[Any, tuple[str, Any]] = {}
        for name, value in values.items():
            key = id(current[name]) if torch.is_tensor(current[name]) else name
            lazy = value.lazy() if isinstance(value, DeferredTensor) else value
            by_tensor.setdefault(key, (name, lazy.detach() if torch.is_tensor(lazy) else lazy))
        return dict(by_tensor.values()), stored

    def _reach(self, files: Files) -> Files:
        """Return `files` as they are if this machine has them, and otherwise the driver's."""
        return files if files.exists() else self.via_driver(files)

    def _match(
        self, model_layout: ModelLayout, source: WeightSource, world: ProcessGroup | None
    ) -> tuple[StoredWeights, Match]:
        """Open stored weights, and match them to the model's tensors under the seed."""
        stored = open_weights(source, self._reach, world)
        seed_everything(self.seed)
        return stored, match_weights(model_layout, stored, source.name)


def _named_like(match: Match, model: nn.Module) -> ties.Modules:
    """Return the model's modules under the prefixes that the names in `match` have."""
    return adapters.base_modules(model) if match.is_base else ties.prefixed_modules(model)


def _with_adapters(model: nn.Module, base: dict[str, Any], stored: StoredWeights) -> dict[str, Any]:
    """Return a value for each entry of the model's state dict, given those of its base model.

    What the model's function has loaded from an adapter's file keeps that value.
    """
    twin = adapters.with_adapters(model, base, stored.adapter)
    twin_values = twin.state_dict(keep_vars=True)
    values: dict[str, Any] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not torch.is_tensor(tensor):
            values |= {name: stored.tensors[name]} if name in stored.tensors else {}
        elif LOADED_VALUE in vars(tensor):
            values[name] = vars(tensor)[LOADED_VALUE]
        elif plain_name(name) in twin_values:
            values[name] = twin_values[plain_name(name)]
    return values


def _fill_unsaved_buffers(model: nn.Module, match: Match, stored: StoredWeights) -> None:
    """Give values to the adapters' buffers that no state dict holds, and so no resume restores."""
    if not (buffers := adapters.unsaved_buffers(model)):
        return
    base = match.values
    if not match.is_base:
        current = model.state_dict(keep_vars=True)
        by_tensor = {id(current[name]): value for name, value in match.values.items()}
        base = {name: by_tensor[id(t)] for name, t in adapters.base_tensors(model).items()}
    twin = adapters.with_adapters(model, base, stored.adapter)
    for name, buffer in buffers.items():
        buffer.copy_(twin.get_buffer(plain_name(name)))


def _check_filled(model: nn.Module) -> None:
    """Raise a `ConfigError` if any parameter or buffer is still NaN."""
    named = [*model.named_parameters(), *model.named_buffers()]
    if unfilled := [name for name, tensor in named if tensor.isnan().any()]:
        raise ConfigError(
            f"init has not filled {join_names(unfilled)}. The model is built without values, "
            "so it must set every parameter, those of norms too."
        )
