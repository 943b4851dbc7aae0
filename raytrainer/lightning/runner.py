"""Calls a module's steps and hooks, and keeps the module as it would be in one process.

A step runs on one microbatch. What it logs, adds to metrics and appends to lists is taken from the
module and collected. A hook runs on every worker, once all workers' microbatches have been added.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from raytrainer.lightning import attributes, outputs
from raytrainer.lightning.attributes import Path, SavedAttributes, describe
from raytrainer.lightning.frozen_writes import FrozenWriteCheck
from raytrainer.lightning.logged_values import LogCall, LoggedValues, reduction_name
from raytrainer.lightning.metric_states import MetricStates
from raytrainer.lightning.optimizers import Schedulers
from raytrainer.lightning.step_effects import StepWatcher
from raytrainer.lightning.support import (
    argument_count,
    lightning_import,
    overrides,
    unsupported,
    uses_first_argument,
)
from raytrainer.lightning.trainer_view import RunPlan, RunPosition, TrainerView
from raytrainer.lightning.unavailable import Unavailable, from_storable, to_storable
from raytrainer.state.collection import Collected
from raytrainer.train.context import Context

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
UPDATE_HOOKS = ("on_before_zero_grad", "on_after_backward", "on_before_optimizer_step")
_STEP_HOOKS = (*UPDATE_HOOKS, "configure_gradient_clipping", "on_train_batch_end")
_OUTPUTS = "the step's result"
LOSS_KEY = "the update's loss"  # Other numbers of a step may be functions of this collected one.


class ModuleRunner:
    """Runs one worker's copy of a module, with a stand-in trainer attached.

    Attributes:
        position: Where the run stands, as the module sees it.
        logs: The reductions of the module's logged values.
        schedulers: The module's learning rate schedulers.
    """

    def __init__(self, module: Any, plan: RunPlan) -> None:
        self.module, self.plan, self.position = module, plan, RunPosition()
        self._metrics = MetricStates(module)
        self.logs, self.schedulers = LoggedValues(self._metrics), Schedulers()
        self._watcher, self._saved = StepWatcher(module), SavedAttributes(module)
        self._writes = FrozenWriteCheck(module)
        self._view: TrainerView | None = None
        self._overridden: dict[str, int | None] = {}
        # The calls of `self.log` in the running step or hook, and their values.
        self._calls: list[LogCall] = []
        self._numbers: dict[str, Any] = {}
        self._set_index: int | None = None  # That of a fit's running validation step, if several.
        self._batch: Any = None  # That of the running step.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None}

    def attach(self) -> None:
        """Give the module and its data module the stand-in trainer, unless they have it."""
        if self._view is None or self.module._trainer is not self._view:
            self._view = TrainerView(
                self.module, self.plan, self.position, lambda: self.logs.latest, self
            )
            self.module.trainer = self._view
            self._metrics.take_over()
            if self.plan.datamodule is not None:
                self.plan.datamodule.trainer = self._view

    def release(self) -> None:
        """Give the module's metrics their states back, once a call of the trainer has ended."""
        self._metrics.hand_back()

    def locate(self, context: Context, stage: str, steps_done: int, rank: int = 0) -> None:
        """Tell the module where the run stands. `stage` is a Lightning `RunningStage` value."""
        self.attach()
        position = self.position
        position.stage, position.global_rank = stage, rank
        position.current_epoch, position.global_step = context.epoch - 1, steps_done
        position.batch_index = context.batch_index
        if (optimizer := context.optimizer) is not None:
            built = optimizer if isinstance(optimizer, list) else [optimizer]
            position.optimizers = [
                built[self.plan.update_order.index(n)] for n in range(len(built))
            ]
            self.schedulers.use(position.optimizers)
            position.lr_scheduler_configs = self.schedulers.configs
        if self.module.device != context.device:  # FSDP moves a module without calling `to`.
            self.module._device = context.device

    def has(self, method: str) -> bool:
        """Return whether the module overrides a method."""
        if method not in self._overridden:
            is_own = overrides(self.module, method)
            self._overridden[method] = (
                argument_count(getattr(self.module, method)) if is_own else None
            )
        return self._overridden[method] is not None

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method that the module overrides, with as many of the arguments as it takes."""
        if not self.has(method):
            return None
        self.module._current_fx_name = method
        return getattr(self.module, method)(*arguments[: self._overridden[method]])

    def transfer(self, batch: Any, index: int) -> Any:
        """Pass a batch through the transfer hooks. A data module's come before the module's."""
        for hook in _TRANSFER_HOOKS:
            datamodule = self.plan.datamodule
            if datamodule is not None and overrides(datamodule, hook):
                method = getattr(datamodule, hook)
            elif self.has(hook):
                method = getattr(self.module, hook)
            else:
                continue
            device = self.module.device
            if hook == "on_before_batch_transfer":
                move = lightning_import(self.module, "utilities").move_data_to_device
                batch = move(method(move(batch, torch.device("cpu")), index), device)
            else:
                batch = method(batch, device, index) if "device" in hook else method(batch, index)
        self._batch = batch
        return batch

    def size_of(self, batch: Any) -> int | None:
        """Return the batch size that Lightning infers, which is the first tensor's length."""
        sizes = lightning_import(self.module, "utilities.data")._extract_batch_size(batch)
        return next((size for size in sizes if size is not None), None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        """Receive a call of `LightningModule.log`, which has checked it and filled in defaults."""
        if options["add_dataloader_idx"] and self._set_index is not None:
            name = f"{name}/dataloader_idx_{self._set_index}"
        key = f"{hook} {name} {sum(call.name == name for call in self._calls)}"
        metric = "" if torch.is_tensor(value) else self._metrics.name_of(value)
        reduction = reduction_name(options["reduce_fx"])
        flags = bool(options["on_step"]), bool(options["on_epoch"])
        call = LogCall(key, hook, name, *flags, reduction, metric, bool(options["logger"]))
        self._calls.append(call)
        if not metric:
            self._numbers[key] = value
            size = options["batch_size"]
            if size is None and call.on_epoch and reduction == "mean" and self._batch is not None:
                size = self.size_of(self._batch)
            if size is not None:
                self._numbers[call.size_key] = size

    def step(self, context: Context, run: Callable[[], Any], set_index: int | None = None) -> Any:
        """Call `run`, which runs a step on a microbatch, and collect what it has done."""
        trains = self.position.stage == "train"
        self._calls, self._numbers, self._set_index = [], {}, set_index
        rates = self._rates()
        if context.is_trial:
            self._metrics.renew()
        self._watcher.begin(trains=trains)
        # As in Lightning, so that no cast of a weight outlives a manual update of that weight.
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            if trains and not context.is_trial:
                result = self._writes.run(run, (context.step, context.batch_index))
            else:
                result = run()
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
            self._set_index = self._batch = None
            try:
                effects = self._watcher.end(is_trial=context.is_trial)
            finally:
                states, forward_values = self._metrics.take_step(trains=trains)
        if rates != self._rates():
            advice = "Use a scheduler, or on_before_optimizer_step."
            raise unsupported(self.module, " sets the learning rate in a step", advice)
        if self.position.stage == "predict":
            for path in effects.appended:
                advice = "Return the values from predict_step."
                raise unsupported(self.module, f" appends to {describe(path)} in predict", advice)
            return result
        appended = {p: to_storable(items, describe(p)) for p, items in effects.appended.items()}
        value = {"logs": self._calls, "metrics": states, "appended": appended}
        numbers = self._numbers | forward_values
        if effects.flags:
            value["flags"] = effects.flags
        if effects.assigned and not trains:  # Only the first batch's values are worth sending.
            value["assigned"] = {
                path: [] if self.position.batch_index else [to_storable(item, describe(path))]
                for path, item in effects.assigned.items()
            }
        if effects.initialized:
            value["initialized"] = effects.initialized
            self._saved.refresh()
        if trains:
            for path, items in appended.items():
                outputs.list_numbers(items, _items_of(path), numbers)
            if self._sends_outputs:
                value["outputs"] = to_storable(result, _OUTPUTS)
                outputs.list_numbers(value["outputs"], _OUTPUTS, numbers)
            loss = result.get("loss") if isinstance(result, Mapping) else None
            if numbers and torch.is_tensor(loss) and loss.numel() == 1:
                numbers[LOSS_KEY] = loss
        self._collect(context, value, numbers)
        return result

    @cached_property
    def _sends_outputs(self) -> bool:
        """Whether `on_train_batch_end` needs what the step returns, which may be large."""
        return self.has("on_train_batch_end") and uses_first_argument(
            self.module.on_train_batch_end
        )

    def _collect(self, context: Context, value: dict[str, Any], numbers: dict[str, Any]) -> None:
        """Send a step's effects to the hooks, unless it is a training step that has had none."""
        if self.position.stage != "train" or any(value.values()) or "outputs" in value:
            context.collect(value, numbers)

    def _rates(self) -> list[float]:
        """Return the learning rates, or the identities of those that are tensors."""
        groups = (group for item in self.position.optimizers for group in item.param_groups)
        return [rate if type(rate := group.get("lr")) is float else id(rate) for group in groups]

    def absorb(self, batches: list[Collected], split: str) -> None:
        """Add to the module what its steps have done in `batches`, on all workers."""
        checksums: dict[Path, set[str]] = {}
        assigned: dict[Path, list[Any]] = {}
        for batch in batches:
            values = [part.value for part in batch.parts]
            states = self._metrics.merge(batch)
            self.logs.add_batch(split, batch, states)
            self._metrics.add(states)
            for path in dict.fromkeys(path for value in values for path in value["appended"]):
                lists = [value["appended"].get(path, []) for value in values]
                items = outputs.join(lists, _items_of(path), batch)
                self._saved.will_change(path)
                attributes.read(self.module, path).extend(
                    [items] if isinstance(items, Unavailable) else items
                )
                self._watcher.note_appended(path)
            for value in values:
                for path, flag in value.get("flags", {}).items():
                    self._saved.set_flag(path, flag)
                assigned |= value.get("assigned", {})
                for path, checksum in value.get("initialized", {}).items():
                    checksums.setdefault(path, set()).add(checksum)
        for path, distinct in checksums.items():
            if len(distinct) > 1:
                self._watcher.make_unreadable(path)
        for path, items in assigned.items():
            self._take_assigned(path, from_storable(items), is_initialized=path in checksums)

    def _take_assigned(self, path: Path, items: list[Any], *, is_initialized: bool) -> None:
        """Give the hooks an attribute that only a validation's first batch has set.

        `items` has its value, or is empty if a later batch has set it too. One that
        `is_initialized` may be a cache, which is not saved and which the steps may read.
        """
        if not is_initialized:
            self._watcher.make_unreadable(path, in_hooks=not items)
            if items:
                self._saved.will_change(path)
        elif items and (self._watcher.has_initialized(path) or isinstance(items[0], Unavailable)):
            return
        if items:
            attributes.write(self.module, path, items[0])
            self._saved.refresh()
            self._watcher.refresh()

    def outputs_of(self, batches: list[Collected]) -> Any:
        """Return what `training_step` would have returned for the last of `batches`."""
        if not (self._sends_outputs and batches):
            return None
        return outputs.join([p.value["outputs"] for p in batches[-1].parts], _OUTPUTS, batches[-1])

    def hook(self, split: str, method: str, *arguments: Any) -> Any:
        """Call a hook on this worker, as all others do, and add what it logs to `split`."""
        if not self.has(method):
            return None
        self._calls, self._numbers = [], {}
        with self.tracking_changes(modes=split == "train", is_frequent=method in _STEP_HOOKS):
            result = self.call(method, *arguments)
        for call in self._calls:
            value = None if call.metric else float(self._numbers[call.key])
            self.logs.add(split, call, value, float(self._numbers.get(call.size_key, 1)))
        return result

    @contextlib.contextmanager
    def tracking_changes(self, *, modes: bool, is_frequent: bool = False) -> Iterator[None]:
        """Give a hook the merged metrics, and note the attributes that it changes.

        Around a hook that `is_frequent`, the module is not searched for new submodules.
        """
        if not is_frequent:
            self._saved.refresh()
        with self._saved.watching(self._list_again, modes=modes), self._metrics.in_place():
            self._watcher.hide(in_hook=True)
            try:
                yield
            finally:
                self._watcher.unhide()
        if not is_frequent:
            self._list_again()

    def _list_again(self) -> None:
        """Look for the module's attributes and metrics anew, since a hook has replaced some."""
        self._watcher.refresh()
        self._saved.refresh()
        self._metrics.find_metrics()

    def state_dict(self) -> dict[str, Any]:
        """Return all that the run must save besides the module's weights and its optimizers."""
        datamodule = self.plan.datamodule
        return {
            "schedulers": self.schedulers.state_dict(),
            "logs": self.logs.state_dict(),
            "metrics": self._metrics.state_dict(),
            "attributes": self._saved.state_dict(),
            "datamodule": {} if datamodule is None else datamodule.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` has returned."""
        self.schedulers.load_state_dict(state["schedulers"])
        self.logs.load_state_dict(state["logs"])
        self._metrics.load_state_dict(state["metrics"])
        self._saved.load_state_dict(state["attributes"])
        self._watcher.refresh()
        self._saved.refresh()
        if self.plan.datamodule is not None and state["datamodule"]:
            self.plan.datamodule.load_state_dict(state["datamodule"])


def _items_of(path: Path) -> str:
    """Return the name of the items that one step has appended to a list."""
    return f"what the step appends to {describe(path)}"
