"""Loader processes, started the way the user's own `DataLoader` would start them."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from raytrainer.data.seeding import mix


def unchanged(value: Any) -> Any:
    return value


def like(loader: DataLoader[Any], dataset: Any, **settings: Any) -> DataLoader[Any]:
    """A loader of `dataset` that collates nothing, with the process settings of `loader`."""
    if loader.num_workers:
        settings |= {
            "num_workers": loader.num_workers,
            "worker_init_fn": partial(_start, loader.dataset, loader.worker_init_fn),
            "multiprocessing_context": loader.multiprocessing_context,
            "prefetch_factor": loader.prefetch_factor,
            "timeout": loader.timeout,
        }
    # With a generator of its own, starting an iterator draws nothing from the global one.
    return DataLoader(dataset, collate_fn=unchanged, generator=torch.Generator(), **settings)


def seeded(loader: DataLoader[Any], *key: int | str) -> DataLoader[Any]:
    assert loader.generator is not None
    loader.generator.manual_seed(mix(*key))
    return loader


def _start(dataset: Any, users_own: Callable[[int], None] | None, number: int) -> None:
    # A signal to the whole process group must not take the data away before the run has saved.
    # The process still ends with its parent, which torch watches.
    os.setpgid(0, 0)
    # The user's code expects to find its own dataset here, not our wrapper.
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)
    if users_own is not None:
        users_own(number)
