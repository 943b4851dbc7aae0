"""Tracks which backward passes a module's manual optimization would have left in each gradient.

No backward pass runs here. A set of parameters is an integer with one bit for each parameter.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.global_loss.model_calls import is_intercepted
from raytrainer.lightning.support import unsupported
from raytrainer.utils.pytree import leaves as leaves_of

_REENTRANT = "CheckpointFunctionBackward"


@dataclass
class _Backward:
    """Holds one call of `manual_backward`.

    Attributes:
        version: The loss's version counter at the call.
        in_graph: The parameters that the loss is known to depend on.
        held: The parameters whose gradient still includes this pass.
    """

    loss: torch.Tensor
    version: int
    in_graph: int
    held: int


class PostponedGradients:
    """Follows one `training_step`'s backward passes and `zero_grad` calls."""

    def __init__(self, module: Any, optimizers: Sequence[Optimizer], carried: int) -> None:
        """`carried` has the parameters that earlier batches have left with a gradient."""
        self._module, self._carried = module, carried
        self._parameters = optimized_parameters(optimizers)
        self._bits = {id(parameter): 1 << n for n, parameter in enumerate(self._parameters)}
        self._owned = [self._set_of(optimized_parameters([item])) for item in optimizers]
        self._trained = self._requiring_grad()
        self._passes: list[_Backward] = []

    @property
    def left_over(self) -> int:
        """The parameters that have a gradient now."""
        return functools.reduce(operator.or_, (item.held for item in self._passes), self._carried)

    def state_of(self, index: int) -> list[int]:
        """Return something that differs whenever an optimizer's gradient has been changed."""
        return [item.held & self._owned[index] for item in self._passes]

    def add(self, loss: torch.Tensor, inputs: Any = None) -> None:
        """Note a backward pass, which may be limited to the parameters in `inputs`."""
        in_graph, is_complete = self._find_parameters(loss)
        held = self._requiring_grad() & (in_graph if is_complete else -1)
        if inputs is not None:
            held &= self._set_of([inputs] if torch.is_tensor(inputs) else inputs)
        self._passes.append(_Backward(loss, loss._version, in_graph, held))

    def zero(self, parameter: torch.Tensor) -> None:
        """Note that a parameter's gradient is set to None."""
        others = ~self._bits.get(id(parameter), 0)
        self._carried &= others
        for item in self._passes:
            item.held &= others

    def loss_for(self, index: int) -> torch.Tensor | None:
        """Return the loss whose gradient an optimizer's parameters have, or None for no gradient.

        Raises a `ConfigError` if there is no such loss.
        """
        owned = self._owned[index]
        if self._carried & owned:
            what = f" steps optimizer {index} with a gradient that an earlier batch has left"
            advice = (
                "Call zero_grad before the backward pass. To accumulate gradients, use a larger "
                "batch with micro_batch_size."
            )
            raise unsupported(self._module, what, advice)
        passes = [item for item in self._passes if item.held & owned]
        if any(owned & (i.in_graph & self._trained) & ~i.held for i in passes):
            what = f" keeps a loss's gradient for only some parameters of optimizer {index}"
            raise unsupported(self._module, what, "Freeze the others before the forward pass.")
        if any(owned & item.held & item.in_graph & ~self._trained for item in passes):
            what = f" unfreezes parameters of optimizer {index} in training_step"
            raise unsupported(self._module, what, "Do that in a hook.")
        self.check_losses()
        return functools.reduce(operator.add, (item.loss for item in passes)) if passes else None

    def check_losses(self) -> None:
        """Raise a `ConfigError` if a loss has been changed in place since its backward pass."""
        if any(item.loss._version != item.version for item in self._passes):
            what = " changes a loss in place after manual_backward"
            raise unsupported(self._module, what, "Write loss = loss + x, not loss += x.")

    def _set_of(self, tensors: Iterable[torch.Tensor]) -> int:
        """Return the set of the optimizers' parameters that are among `tensors`."""
        return sum({self._bits.get(id(tensor), 0) for tensor in tensors})

    def _requiring_grad(self) -> int:
        """Return the set of the parameters that are not frozen."""
        return self._set_of(parameter for parameter in self._parameters if parameter.requires_grad)

    def _find_parameters(self, loss: torch.Tensor) -> tuple[int, bool]:
        """Return the parameters in a loss's graph, and whether the graph shows all that it has.

        It does not under reentrant checkpointing, or while the model's outputs are gathered.
        """
        nodes = _nodes_of(loss)
        leaves = [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
        leaves += [loss] * loss.is_leaf
        is_complete = all(type(node).__name__ != _REENTRANT for node in nodes)
        if any(id(leaf) not in self._bits for leaf in leaves) and is_intercepted(self._module):
            is_complete = False
        return self._set_of(leaves), is_complete


def is_recomputed(loss: torch.Tensor) -> bool:
    """Return whether a loss's backward pass will repeat a part of the forward pass."""
    for node in _nodes_of(loss):
        names = (name for name in dir(type(node)) if name.startswith("_raw_saved_"))
        saved = leaves_of([getattr(node, name) for name in names])
        hooks = (getattr(item, "unpack_hook", None) for item in saved)
        modules = (getattr(hook, "__module__", "") for hook in hooks)
        if type(node).__name__ == _REENTRANT or "torch.utils.checkpoint" in modules:
            return True
    return False


def _nodes_of(loss: torch.Tensor) -> set[Any]:
    """Return the nodes of a loss's autograd graph."""
    nodes: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    return nodes
