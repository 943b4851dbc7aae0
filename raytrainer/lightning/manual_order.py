"""Finds the order in which a module steps its optimizers, by a trial of a copy on the driver.

The result is only an expectation. Each real step checks it, and is refused if it differs.
"""

from __future__ import annotations

import contextlib
import copy
import graphlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.introspection.object_graph import MAX_WALKED_OBJECTS, walk_objects
from raytrainer.lightning.manual_runner import ManualRunner
from raytrainer.lightning.manual_step import ManualStep
from raytrainer.lightning.support import lightning_import, unsupported
from raytrainer.lightning.trainer_view import RunPlan
from raytrainer.utils.seeding import preserve_rng_state

_MAX_TRIALS = 12  # An optimizer that steps in none of these batches is expected to come last.


def find_update_order(module: Any, plan: RunPlan) -> tuple[int, ...]:
    """Return the indices of a module's optimizers, in the order in which they step."""
    with _preserving_generators(module, plan.train_dataloader):
        try:
            datamodule = copy.copy(plan.datamodule)
            runner = ManualRunner(_copy_of(module), replace(plan, datamodule=datamodule))
        except Exception:  # It holds something that cannot be copied, and so gets no trial.
            runner = ManualRunner(module, plan)
        runner.attach()
        position = runner.position
        position.stage, position.optimizers = "train", runner.schedulers.configure(runner.module)
        runner.schedulers.use(position.optimizers)
        position.lr_scheduler_configs = runner.schedulers.configs
        owned = [{*map(id, optimized_parameters([item]))} for item in position.optimizers]
        if any(left & right for left, right in itertools.combinations(owned, 2)):
            what = " has a parameter in several optimizers"
            raise unsupported(module, what, "Give each parameter to one optimizer.")
        sequences: list[list[int]] = []
        if len(owned) > 1 and runner.module is not module:
            with contextlib.suppress(Exception):  # The real steps report the module's errors.
                _try_steps(runner, sequences)
    return _merge(sequences, len(owned))


def _try_steps(runner: ManualRunner, sequences: list[list[int]]) -> None:
    """Run steps until one uses all optimizers, and append those that each has stepped."""
    module, position = runner.module, runner.position
    loader = getattr(runner.plan.train_dataloader, "loader", runner.plan.train_dataloader)
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return  # A stream may not give a sample a second time.
    size = None if loader.batch_sampler is None else getattr(loader.batch_sampler, "batch_size", 2)
    dataset, collate = _copy_of((loader.dataset, loader.collate_fn), shares_data=True)
    batch = next(iter(DataLoader(dataset, batch_size=size, collate_fn=collate)))
    move = lightning_import(module, "utilities").move_data_to_device
    with runner.silenced(), torch.enable_grad():
        for hook in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
            with contextlib.suppress(Exception):
                runner.call(hook)
        for position.batch_index in range(_MAX_TRIALS):
            step = ManualStep(module, position, (), None)
            sequences.append(step.stepped)
            runner.train(step, move(copy.deepcopy(batch), module.device), {})
            if len(step.stepped) == len(position.optimizers):
                return


def _merge(sequences: list[list[int]], count: int) -> tuple[int, ...]:
    """Return an order of all optimizers that agrees with the `sequences`, if there is one."""
    sorter = graphlib.TopologicalSorter[int]()
    for sequence in sequences:
        for place, index in enumerate(sequence):
            sorter.add(index, *sequence[:place])
    try:
        return tuple(dict.fromkeys([*sorter.static_order(), *range(count)]))
    except graphlib.CycleError:
        return tuple(range(count))


def _copy_of(value: Any, *, shares_data: bool = False) -> Any:
    """Return a deep copy. With `shares_data`, the tensors and arrays in attributes are shared."""
    memo: dict[int, Any] = {}
    for _, owner in itertools.islice(walk_objects(value), MAX_WALKED_OBJECTS):
        items = (
            owner if isinstance(owner, list | tuple) else getattr(owner, "__dict__", {}).values()
        )
        for item in items:
            if shares_data and isinstance(item, torch.Tensor | np.ndarray):
                memo[id(item)] = item
            elif torch.is_tensor(item) and not item.is_leaf:  # `deepcopy` refuses these.
                memo[id(item)] = item.detach().clone()
    return copy.deepcopy(value, memo)


@contextlib.contextmanager
def _preserving_generators(module: Any, loader: Any) -> Iterator[None]:
    """Restore the global random generators, and those that the module's and data's code use."""
    roots = [module, *(getattr(loader, name, None) for name in ("dataset", "collate_fn"))]
    generators = ObjectGenerators(roots, code=True)
    states = generators.get_states()
    try:
        with preserve_rng_state(module.device):
            yield
    finally:
        generators.set_states(states)
