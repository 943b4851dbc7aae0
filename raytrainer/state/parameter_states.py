"""The optimizers' state of each parameter, which lies with the worker that owns it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from raytrainer.parallel.parallelism import DataParallel
from raytrainer.parallel.strategy import optimized
from raytrainer.state import optimizers
from raytrainer.state.model import all_read, plain_name
from raytrainer.state.optimization import OptimizerContainer
from raytrainer.state.param_groups import including


class ParameterStates:
    """By the optimizer's number and the name, before which a wrapped optimizer's path stands."""

    def __init__(self, optimization: OptimizerContainer, parallel: DataParallel) -> None:
        self._optimization, self._parallel = optimization, parallel

    def disown(self) -> None:
        """Drop the state that an optimizer made up front for other workers' parameters."""
        for optimizer in self._optimization.optimizers:
            others = [p for p in optimized([optimizer]) if not self._parallel.owns(p)]
            for layer in optimizers.layers(optimizer).values():
                for parameter in others:
                    getattr(layer, "state", {}).pop(parameter, None)

    def state_dict(self) -> dict[tuple[int, str], Any]:
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimization.optimizers:
                held, names = getattr(optimizer, "state", {}), self._optimization.names
                stack.enter_context(including(optimizer, [p for p in held if id(p) in names]))
            return self._states()

    def load_state_dict(self, states: Mapping[tuple[int, str], Any]) -> None:
        self.disown()
        optimization = self._optimization
        states = {(number, plain_name(name)): state for (number, name), state in states.items()}
        named = list(self._parallel.sharding.model.named_parameters())
        with contextlib.ExitStack() as stack:
            # Else a parameter that is in no group is one that the code has dropped.
            for number in (n for n in optimization.continued if optimization.groups[n].is_edited):
                saved = [each for name, each in named if (number, plain_name(name)) in states]
                stack.enter_context(including(optimization.optimizers[number], saved))
            self._load(states)

    def _states(self) -> dict[tuple[int, str], Any]:
        found: dict[tuple[int, str], Any] = {}
        names = self._optimization.names
        for number, optimizer in enumerate(self._optimization.optimizers):
            for path, layer in optimizers.uncovered(optimizer).items():
                own = {names.get(id(p)): p for p in optimized([layer]) if self._parallel.saves(p)}
                states = optimizers.split(layer, names)[0].items() if own else ()
                found |= {
                    (number, path + name): self._parallel.sharding.marked(own[name], state)
                    for name, state in states
                    if name in own
                }
        return found

    def _load(self, states: Mapping[tuple[int, str], Any]) -> None:
        optimization, names = self._optimization, self._optimization.names
        saved, optimization.saved = optimization.saved, {}
        dtypes = {plain_name(name): dtype for name, dtype in saved.get("dtypes", {}).items()}
        for number in optimization.continued:
            parts = (
                saved["parts"][number] if "parts" in saved else {"": (saved["loose"][number], {})}
            )
            for path, layer in optimizers.uncovered(optimization.optimizers[number]).items():
                own, same_type = {}, set()
                for parameter in filter(self._parallel.owns, optimized([layer])):
                    name = names.get(id(parameter), "")
                    if (key := (number, plain_name(path + name))) in states:
                        own[name] = all_read(self._parallel.sharding.cut(parameter, states[key]))
                    if dtypes.get(plain_name(name), "torch.float32") == str(parameter.dtype):
                        same_type.add(name)
                loose, beside = parts.get(path, ({}, {}))
                optimizers.load(layer, names, own, loose, beside, same_type)
