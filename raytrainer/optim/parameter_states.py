"""Saves and restores the optimizers' per-parameter state, under the parameters' names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.model.build import materialize_all, plain_name
from raytrainer.optim import state_dict
from raytrainer.optim.container import OptimizerContainer
from raytrainer.optim.param_groups import temporary_group


class ParameterStates:
    """Saves and restores this rank's per-parameter optimizer state, such as Adam's moments.

    The state dict's keys are `(optimizer index, parameter name)`. If one optimizer wraps another,
    the inner optimizer's names are prefixed with its attribute path.
    """

    def __init__(self, container: OptimizerContainer, parallel: DataParallel) -> None:
        self._container, self._parallel = container, parallel

    def drop_unowned(self) -> None:
        """Free the optimizer state of parameters that another rank updates, as under ZeRO-1.

        Some optimizers allocate state for every parameter when they are built.
        """
        for optimizer in self._container.optimizers:
            others = [p for p in optimized_parameters([optimizer]) if not self._parallel.owns(p)]
            for layer in state_dict.nested_optimizers(optimizer).values():
                for parameter in others:
                    getattr(layer, "state", {}).pop(parameter, None)

    def state_dict(self, *, all_owned: bool = False) -> dict[tuple[int, str], Any]:
        """Return the per-parameter optimizer state that this rank saves.

        This includes the state of parameters that user code has removed from `param_groups`. With
        `all_owned`, it also includes this rank's copies of the state that another rank saves.
        """
        with contextlib.ExitStack() as stack:
            for optimizer in self._container.optimizers:
                optimizer_state = getattr(optimizer, "state", {})
                names = self._container.parameter_names
                stack.enter_context(
                    temporary_group(optimizer, [p for p in optimizer_state if id(p) in names])
                )
            return self._collect_states(self._parallel.owns if all_owned else self._parallel.saves)

    def load_state_dict(self, states: Mapping[tuple[int, str], Any]) -> None:
        """Load the optimizer state of the parameters that this rank updates.

        Call `OptimizerContainer.load_state_dict` first.
        """
        self.drop_unowned()
        container = self._container
        states = {(number, plain_name(name)): state for (number, name), state in states.items()}
        named = list(self._parallel.layout.model.named_parameters())
        with contextlib.ExitStack() as stack:
            # Unless the groups were edited, a parameter in no group is one that the code dropped.
            for number in (n for n in container.resumed_indices if container.groups[n].is_edited):
                saved = [
                    parameter for name, parameter in named if (number, plain_name(name)) in states
                ]
                stack.enter_context(temporary_group(container.optimizers[number], saved))
            self._load(states)

    def _if_sharded(self, parameter: Any) -> Any:
        """Return `parameter` if its optimizer state is sharded as it is, and otherwise None."""
        return parameter if self._parallel.has_sharded_state(parameter) else None

    def _collect_states(self, wanted: Callable[[Any], bool]) -> dict[tuple[int, str], Any]:
        """Return the optimizer state of each `wanted` parameter in `param_groups`."""
        collected: dict[tuple[int, str], Any] = {}
        names, layout = self._container.parameter_names, self._parallel.layout
        for number, optimizer in enumerate(self._container.optimizers):
            for path, layer in state_dict.separately_saved(optimizer).items():
                owned = {names.get(id(p)): p for p in optimized_parameters([layer]) if wanted(p)}
                states = state_dict.split_state(layer, names)[0].items() if owned else ()
                collected |= {
                    (number, path + name): layout.wrap_shards(self._if_sharded(owned[name]), state)
                    for name, state in states
                    if name in owned
                }
        return collected

    def _load(self, states: Mapping[tuple[int, str], Any]) -> None:
        """Load this rank's shards of the per-parameter `states` into the optimizers.

        An optimizer whose class has changed since the save is skipped.
        """
        container, names = self._container, self._container.parameter_names
        saved = container.pop_loaded_state()
        dtypes = {plain_name(name): dtype for name, dtype in saved["dtypes"].items()}
        for number in container.resumed_indices:
            parts = saved["parts"][number]
            for path, layer in state_dict.separately_saved(container.optimizers[number]).items():
                owned, same_type = {}, set()
                for parameter in filter(self._parallel.owns, optimized_parameters([layer])):
                    name = names.get(id(parameter), "")
                    if (key := (number, plain_name(path + name))) in states:
                        owned[name] = materialize_all(
                            self._parallel.layout.take_shard(
                                self._if_sharded(parameter), states[key]
                            )
                        )
                    if dtypes.get(plain_name(name), "torch.float32") == str(parameter.dtype):
                        same_type.add(name)
                loose, other_entries = parts.get(path, ({}, {}))
                state_dict.load_state(layer, names, owned, loose, other_entries, same_type)
