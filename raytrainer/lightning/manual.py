"""Carries a module's manual optimization by one `Phase` for each of its optimizers.

Each phase runs `training_step` with the same random numbers and buffers, and returns the loss of
its own update. Only the last phase leaves its effects, such as logged values and changed buffers.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.factory import fsdp_of
from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.learner import Learner, Phase
from raytrainer.lightning import outputs
from raytrainer.lightning.adapter import LightningAdapter, UpdateHooks, adapt
from raytrainer.lightning.manual_order import find_update_order
from raytrainer.lightning.manual_runner import ManualRunner
from raytrainer.lightning.manual_step import ManualStep, Weights, replacing_items
from raytrainer.lightning.runner import LOSS_KEY
from raytrainer.lightning.support import unsupported
from raytrainer.lightning.trainer_view import RunPlan
from raytrainer.lightning.unavailable import from_storable, to_storable
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.state.collection import Collected
from raytrainer.train.context import Callback, Context
from raytrainer.train.dry_run import DryRun

_ARGUMENTS = "what training_step passes to a scheduler"


def adapt_manual(module: Any, fields: Mapping[str, Any], plan: RunPlan, settings: Any) -> Learner:
    """Return the learner that trains a module whose `automatic_optimization` is off."""
    peers = PeerLayout.of(settings)
    for what, is_set, advice in (
        (str(peers), peers.size > 1, "Use automatic optimization, or a Learner with phases."),
        ("FSDP", fsdp_of(settings.strategy) is not None, 'Use strategy="zero1".'),
        ("grad_accumulation", fields.get("grad_accumulation", 1) > 1, "Use micro_batch_size."),
        ("clip_norm", fields.get("clip_norm") is not None, "Call self.clip_gradients."),
    ):
        if is_set:
            raise unsupported(module, f" optimizes manually with {what}", advice)
    adapter = ManualAdapter(module, plan)
    learner = adapt(module, fields, plan, adapter)
    plan.update_order = order = find_update_order(module, plan)
    own = LightningAdapter, UpdateHooks
    others = [c for c in learner.callbacks if not isinstance(c, own)]
    callbacks = [adapter, ManualUpdates(adapter), adapter.previous, *others]
    learner = replace(learner, callbacks=callbacks, backward=torch.Tensor.backward)
    if len(order) == 1:
        return learner
    step: Any = learner.step
    phases = [
        Phase(
            _phase_name(index),
            replace(step, run=partial(adapter.training_step, phase=phase)),
            partial(adapter.configure_optimizers, phase=phase),
            share_seed=True,
        )
        for phase, index in enumerate(order)
    ]
    return replace(learner, step=None, optimizer=None, phases=phases)


class PreviousWeights(Callback):
    """Holds the weights from before the step's finished updates, also for a replacement worker.

    It has no hooks, so that the engine does not copy the weights before each hook.
    """

    def __init__(self) -> None:
        self.weights: Weights = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the weights. Between steps there are none."""
        return {"weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` has returned."""
        self.weights = dict(state["weights"])


class ManualAdapter(LightningAdapter):
    """Supplies the phases' functions from a module that optimizes manually."""

    runner: ManualRunner

    def __init__(self, module: Any, plan: RunPlan) -> None:
        super().__init__(module, plan)
        self.runner, self.previous = ManualRunner(module, plan), PreviousWeights()
        self._built: list[Any] = []

    def configure_optimizers(self, model: nn.Module, phase: int = 0) -> Any:
        """Return one phase's optimizer. The first phase has the module build them all."""
        runner = self.runner
        if not phase:
            runner.attach()
            runner.position.stage = "train"
            self._built = runner.schedulers.configure(runner.module)
        return self._built[runner.plan.update_order[phase]]

    def training_step(self, model: nn.Module, batch: Any, phase: int = 0) -> Any:
        """Run the module's `training_step` on a microbatch, and return a phase's loss or None."""
        runner, (_, current) = self.runner, self._enter("train")
        module, order = runner.module, runner.plan.update_order
        step = ManualStep(module, runner.position, order, phase, runner.carried)
        run = partial(runner.train, step, batch, self.previous.weights)
        if phase < len(order) - 1:
            with DryRun(current, sharded=False), _copied_buffers(module), runner.silenced():
                runner.step(current, run)
            value, numbers = dict[str, Any](), runner.effects[1]
        else:
            before = {name: buffer.clone() for name, buffer in module.named_buffers()}
            runner.step(current, run)
            value, numbers = runner.effects
            if step.loss is None:  # The engine undoes the buffers' changes when it skips an update.
                value["buffers"] = _changed_buffers(module, before)
        if step.loss is not None:
            numbers[LOSS_KEY] = step.loss
        value["scheduled"] = to_storable([call[1:] for call in step.scheduled], _ARGUMENTS)
        if step.scheduled:
            outputs.list_numbers(value["scheduled"], _ARGUMENTS, numbers)
        value["calls"] = {
            "stepped": step.stepped,
            "counted": runner.position.global_step - runner.optimizer_steps,
            "clips": step.clips,
            "schedulers": [call[0] for call in step.scheduled],
            "carried": hex(step.gradients.left_over),
        }
        runner.effects = {}, {}
        current.collect(value, numbers)
        return self._weighted(step.loss, batch)

    def on_step_end(self, context: Context) -> None:
        """Finish what `training_step` has asked for, and go on as after an automatic step."""
        runner, collected = self.runner, context.collected
        self.previous.weights = {}
        last = _phase_name(runner.plan.update_order[-1])
        batches = [
            _with_exact_numbers(batch, collected)
            for batch in collected
            if batch.phase in (None, last)
        ]
        runner.locate(context, "train", context.step, context.rank)
        for batch in batches:
            self._finish(batch)
        context.collected = batches
        try:
            super().on_step_end(context)
        finally:
            context.collected = collected

    def _finish(self, batch: Collected) -> None:
        """Count a batch's optimizer steps, step its schedulers, and keep its buffers."""
        runner = self.runner
        calls = _agreed(runner.module, [part.value["calls"] for part in batch.parts])
        runner.optimizer_steps += calls["counted"]
        runner.carried = int(calls["carried"], 16)
        for number, index in enumerate(calls["schedulers"]):
            parts = [part.value["scheduled"][number] for part in batch.parts]
            path = f"{_ARGUMENTS}[{number}]"
            is_constant = all(repr(part) == repr(parts[0]) for part in parts) and not any(
                is_exact for name, is_exact in batch.is_exact.items() if name.startswith(path)
            )
            arguments, options = (
                from_storable(parts[0]) if is_constant else outputs.join(parts, path, batch)
            )
            runner.position.lr_scheduler_configs[index].scheduler.step(*arguments, **options)
        for name, values in batch.parts[-1].value.get("buffers", {}).items():
            runner.module.get_buffer(name).data = values


# A callback's state is saved under this name, by which `evaluate` and an export look for it.
ManualAdapter.__name__ = LightningAdapter.__name__


class ManualUpdates(Callback):
    """Clips an update's gradient as the step has asked, and calls `on_before_optimizer_step`."""

    def __init__(self, adapter: ManualAdapter) -> None:
        self._runner, self._previous = adapter.runner, adapter.previous

    def on_before_update(self, context: Context) -> None:
        """Prepare one optimizer's update, and keep its old weights for the later phases."""
        runner, order = self._runner, self._runner.plan.update_order
        index = next(n for n in order if context.phase in (None, _phase_name(n)))
        runner.locate(context, "train", context.step, context.rank)
        optimizer, calls = runner.position.optimizers[index], []
        for part in (part for batch in context.collected for part in batch.parts):
            stepped, clips = part.value["calls"]["stepped"], part.value["calls"]["clips"]
            earlier = stepped.index(index) if index in stepped else None
            calls.append((earlier, [clip[1:] for clip in clips if clip[0] == index]))
        earlier, clips = _agreed(runner.module, calls)
        runner.position.global_step += earlier
        for clip in clips:
            runner.module.clip_gradients(optimizer, *clip)
        runner.hook("train", "on_before_optimizer_step", optimizer)
        if index != order[-1]:
            numbered = enumerate(optimized_parameters([optimizer]))
            old = {n: p.detach().clone() for n, p in numbered if p.grad is not None}
            self._previous.weights[index] = old


def _phase_name(index: int) -> str:
    """Return the name of the phase that updates the optimizer with this index."""
    return f"optimizer_{index}"


def _agreed(module: Any, calls: Sequence[Any]) -> Any:
    """Return what all microbatches have asked for, or raise a `ConfigError` if they differ."""
    if any(call != calls[0] for call in calls):
        what = " steps or clips in other ways for different parts of a batch"
        raise unsupported(module, what, "Decide by batch_idx or global_step, not by the data.")
    return calls[0]


def _with_exact_numbers(batch: Collected, phases: Sequence[Collected]) -> Collected:
    """Return the last phase's batch, with the numbers that only an earlier phase knows exactly.

    Such a number has the same value in each microbatch there, under its name or as the loss.
    """
    numbers, is_exact = dict(batch.numbers), dict(batch.is_exact)
    for name in [name for name in numbers if not is_exact[name]]:
        ours = [part.numbers.get(name, math.nan) for part in batch.parts]
        for other, key in ((other, key) for other in phases for key in (name, LOSS_KEY)):
            theirs = [part.numbers.get(key, math.nan) for part in other.parts]
            is_same = len(ours) == len(theirs) and all(map(math.isclose, ours, theirs))
            if is_same and other.is_exact[key]:
                numbers[name], is_exact[name] = other.numbers[key], True
    return replace(batch, numbers=numbers, is_exact=is_exact)


@contextlib.contextmanager
def _copied_buffers(model: nn.Module) -> Iterator[None]:
    """Let a block work on copies of the buffers, which its backward pass then finds unchanged."""
    copies = {id(buffer): buffer.clone() for buffer in model.buffers()}
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            own = {name: copies[id(b)] for name, b in module._buffers.items() if b is not None}
            if own and isinstance(module._buffers, dict):
                stack.enter_context(replacing_items(module._buffers, own))
        yield


def _changed_buffers(model: nn.Module, before: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return by name the buffers that differ from their earlier values."""
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if name in before and not buffer.is_sparse and not torch.equal(buffer, before[name])
    }
