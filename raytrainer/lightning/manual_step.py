"""Runs a `training_step` that optimizes manually, to get the loss of one of its updates.

The step runs from its start for each update. Its backward passes, updates, clipping and scheduler
steps are only noted. An update that is already done is reenacted by swapping in the new weights.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.lightning.manual_gradients import PostponedGradients, is_recomputed
from raytrainer.lightning.manual_watcher import ORDER_ADVICE, ParameterWatcher
from raytrainer.lightning.support import unsupported
from raytrainer.lightning.trainer_view import RunPosition
from raytrainer.model.build import preserving_requires_grad
from raytrainer.optim.param_groups import ParamGroupsSnapshot

Weights = dict[int, dict[int, torch.Tensor]]  # By the index of the optimizer, and of its parameter.


class _LaterUpdateError(BaseException):
    """Ends a step at a later phase's update. A user's `except Exception` does not catch it."""


class ManualStep:
    """Runs `training_step` once, and notes what it asks of its optimizers and schedulers.

    Attributes:
        loss: The loss of the phase's update, or None if its optimizer has nothing to do.
        stepped: The indices of the optimizers that have stepped, in order.
        clips: An optimizer's index, the limit and the algorithm of each `clip_gradients` call.
        scheduled: A scheduler's index, and the arguments and options of each of its steps.
    """

    def __init__(
        self,
        module: Any,
        position: RunPosition,
        order: Sequence[int],
        phase: int | None,
        carried: int = 0,
    ) -> None:
        """`order` has the optimizer of each phase. Without a `phase`, only `stepped` is of use."""
        self._module, self._order, self._phase = module, order, phase
        self._optimizers = position.optimizers
        self._schedulers = [config.scheduler for config in position.lr_scheduler_configs]
        self.gradients = PostponedGradients(module, self._optimizers, carried)
        self._watcher = ParameterWatcher(module, self.gradients)
        self._undo = contextlib.ExitStack()
        self._new_weights: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._clipped: dict[int, list[int]] = {}  # Each optimizer's gradient when it was clipped.
        self._passes_before_update = 0  # The backward passes before the last earlier update.
        self.loss: torch.Tensor | None = None
        self.stepped: list[int] = []
        self.clips: list[tuple[int, Any, Any]] = []
        self.scheduled: list[tuple[int, tuple[Any, ...], dict[str, Any]]] = []

    def run(self, step: Callable[[], Any], previous: Weights) -> Any:
        """Call `step` and return its result, or None if it has reached a later phase's update.

        `previous` has the weights from before the updates that are done.
        """
        module, result = self._module, None
        settings = ParamGroupsSnapshot(self._optimizers)
        flags = [parameter.requires_grad for parameter in module.parameters()]
        with preserving_requires_grad(module), self._undo:
            self._rewind(previous)
            with contextlib.suppress(_LaterUpdateError), self._intercepting(), self._watcher:
                result = step()
                if flags != [parameter.requires_grad for parameter in module.parameters()]:
                    what = " leaves requires_grad changed after training_step"
                    raise unsupported(module, what, "Call untoggle_optimizer, or use a hook.")
        self.gradients.check_losses()
        if changed := [key for group in settings.changes() for key in group]:
            what = f" sets an optimizer's {changed[0]} in a step"
            raise unsupported(module, what, "Use a scheduler, or on_before_optimizer_step.")
        return result

    def _rewind(self, previous: Weights) -> None:
        """Give the parameters of earlier phases their old weights, until their optimizer steps."""
        for index in self._order[: self._phase or 0]:
            parameters = optimized_parameters([self._optimizers[index]])
            for number, old in previous.get(index, {}).items():
                parameter = parameters[number]
                self._new_weights.setdefault(index, []).append((parameter, parameter.data))
                parameter.data = old.to(parameter.device)
            self._watcher.protect(parameters)
            self._undo.callback(self._advance, index)
        if self._new_weights:  # A detached tensor keeps the weights that the forward pass has used.
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
            self._undo.enter_context(hooks)

    def _advance(self, index: int) -> None:
        """Give an optimizer's parameters back their updated weights."""
        self._watcher.is_paused = True
        for parameter, data in self._new_weights.pop(index, ()):
            parameter.data = data
        self._watcher.is_paused = False

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Send the calls of the optimizers' and schedulers' `step`, and the clipping, here."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(_replacing(self._module, "clip_gradients", self._clip))
            for index, optimizer in enumerate(self._optimizers):
                stack.enter_context(_replacing(optimizer, "step", partial(self._step, index)))
            for index, scheduler in enumerate(self._schedulers):
                stack.enter_context(_replacing(scheduler, "step", partial(self._schedule, index)))
            yield

    def _step(self, index: int, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Receive a call of an optimizer's `step`."""
        module, optimizer = self._module, self._optimizers[index]
        calls_once = type(optimizer).__module__.startswith("torch.optim") and not isinstance(
            optimizer, torch.optim.LBFGS
        )
        if options or (closure is not None and not calls_once):
            what = f" passes a closure or options to {type(optimizer).__name__}.step"
            raise unsupported(module, what, "Use an optimizer that needs one gradient.")
        with torch.enable_grad():
            result = None if closure is None else closure()
        if index in self.stepped:
            what = f" steps optimizer {index} twice in one training_step"
            raise unsupported(module, what, "Step it once, and the others only every few batches.")
        self.stepped.append(index)
        if self._phase is None:
            return result
        self._check_sequence(index)
        own = self._order[self._phase]
        if self._order.index(index) > self._phase:
            raise _LaterUpdateError
        if index != own:
            self._passes_before_update = len(self.gradients.state_of(own))
            self._advance(index)
            return result
        self.loss = self.gradients.loss_for(index)
        now = self.gradients.state_of(index)
        is_older = any(now[: self._passes_before_update])
        if self.loss is not None and is_older and is_recomputed(self.loss):
            what = (
                " has activation checkpointing in a backward pass before another optimizer's step"
            )
            raise unsupported(module, what, "Step each optimizer after its own backward pass.")
        if self.loss is not None and index == self._order[-1]:
            self._watcher.mark_outdated(optimized_parameters([optimizer]))
            # The watcher does not see into compiled code.
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        return result

    def _check_sequence(self, index: int) -> None:
        """Raise a `ConfigError` if the calls before an optimizer's step are in another order."""
        module, optimizer = self._module, self._optimizers[index]
        if self.stepped != sorted(self.stepped, key=self._order.index):
            what = f" steps its optimizers in the order {self.stepped}, and not {[*self._order]}"
            advice = f"Keep to one order, and {ORDER_ADVICE}"
            raise unsupported(module, what, advice)
        if any(self._schedulers[number].optimizer is optimizer for number, *_ in self.scheduled):
            what = " steps a scheduler before its optimizer"
            raise unsupported(module, what, "Step it afterward.")
        now = [*filter(None, self.gradients.state_of(index))]
        if self._clipped.get(index, now) != now:
            what = " changes a gradient between clip_gradients and the optimizer's step"
            raise unsupported(module, what, "Clip just before the step.")

    def _clip(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Receive a call of `clip_gradients`. It has no effect once the optimizer has stepped."""
        groups = optimizer.param_groups
        index = next(n for n, known in enumerate(self._optimizers) if known.param_groups is groups)
        if index not in self.stepped:
            self._clipped.setdefault(index, [*filter(None, self.gradients.state_of(index))])
            self.clips.append((index, gradient_clip_val, gradient_clip_algorithm))

    def _schedule(self, index: int, *arguments: Any, **options: Any) -> None:
        """Step a scheduler for the rest of this call, so that the module reads the new rate."""
        scheduler = self._schedulers[index]
        self.scheduled.append((index, arguments, options))
        replacement = vars(scheduler).pop("step")
        try:
            self._undo.callback(ParamGroupsSnapshot(self._optimizers).restore)
            self._undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
            with warnings.catch_warnings(action="ignore"):  # The optimizer has not yet stepped.
                scheduler.step(*arguments, **options)
        finally:
            vars(scheduler)["step"] = replacement


@contextlib.contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object for the length of a block."""
    with replacing_items(vars(owner), {name: value}):
        yield


@contextlib.contextmanager
def replacing_items(values: dict[str, Any], new: Mapping[str, Any]) -> Iterator[None]:
    """Set items of a dict for the length of a block."""
    old = {key: values[key] for key in new if key in values}
    values.update(new)
    try:
        yield
    finally:
        for key in new.keys() - old.keys():
            values.pop(key, None)
        values.update(old)
