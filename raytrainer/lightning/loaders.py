"""Turns what Lightning accepts as loaders into data that a trainer accepts.

Lightning's own `CombinedLoader` joins several loaders. Every worker reads all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from raytrainer.data.factory import check_data
from raytrainer.data.prebatched import WholeBatches, is_plain
from raytrainer.lightning.support import lightning_base, lightning_import


def training_data(owner: Any, loaders: Any) -> Any:
    """Return the data to train on. `owner` is the module, or else the data module."""
    if isinstance(loaders, list | tuple | Mapping):
        combined = lightning_import(owner, "utilities").CombinedLoader(loaders, "max_size_cycle")
        return CombinedBatches(combined)
    return _single(loaders)


def evaluation_data(loaders: Any) -> Any:
    """Return the data to evaluate on: one set, or a dict of sets that are read in turn."""
    if _is_combined(loaders) and loaders._mode == "sequential":
        loaders = loaders.flattened
    if isinstance(loaders, list | tuple):
        if len(loaders) == 1:
            return _single(loaders[0])
        loaders = {str(index): loader for index, loader in enumerate(loaders)} or None
    if isinstance(loaders, Mapping):
        return {name: _single(loader) for name, loader in loaders.items()}
    return _single(loaders)


def is_collated(data: Any) -> bool:
    """Return whether data gives finished batches, which are split only if they have rows."""
    if isinstance(data, DataLoader):
        return not is_plain(data) or data.batch_sampler is None
    return isinstance(data, WholeBatches)


def _is_combined(loader: Any) -> bool:
    """Return whether a value is a `CombinedLoader`."""
    return lightning_base(loader, "CombinedLoader") is not None


def _single(loader: Any) -> Any:
    """Return one loader as data. The batches of a plain iterable are not split."""
    if _is_combined(loader):
        return CombinedBatches(loader)
    is_iterable = isinstance(loader, Iterable) and not isinstance(loader, DataLoader | str)
    is_map_style = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    return WholeBatches(loader) if is_iterable and not is_map_style else loader


class _CombinedStream(IterableDataset[Any]):
    """Yields the batches of a `CombinedLoader`. Each pass has a new one, with no position."""

    def __init__(self, combined: Any) -> None:
        self.kind, self.loaders, self.mode = type(combined), combined.iterables, combined._mode

    def __iter__(self) -> Iterator[Any]:
        for batch, _, _ in self.kind(self.loaders, self.mode):
            yield batch


class CombinedBatches(DataLoader[Any]):
    """Gives the batches of a `CombinedLoader`, each of which holds one batch of every loader.

    Such a batch is split if all its parts have `batch_size` rows from the default `collate_fn`.
    Otherwise one worker gets it.
    """

    def __init__(self, combined: Any) -> None:
        loaders = self._loaders = list(combined.flattened)
        self._length_rule = {"min_size": min, "sequential": sum}.get(combined._mode, max)
        for loader in loaders:
            check_data("each of the combined loaders", _single(loader))
        sizes = {
            loader.batch_size if is_plain(loader) and loader.collate_fn is default_collate else None
            for loader in loaders
        }
        size = sizes.pop() if len(sizes) == 1 else None
        super().__init__(_CombinedStream(combined), batch_size=size)
        samplers = [
            getattr(owner, "sampler", None)
            for loader in loaders
            for owner in (loader, getattr(loader, "batch_sampler", None))
        ]
        if samplers := [sampler for sampler in samplers if hasattr(sampler, "set_epoch")]:
            self.set_epoch = functools.partial(_set_epoch, samplers)

    def __iter__(self) -> Any:
        return iter(self.dataset)

    def __len__(self) -> int:
        return int(self._length_rule([len(loader) for loader in self._loaders]))  # type: ignore[operator]


def _set_epoch(samplers: Sequence[Any], epoch: int) -> None:
    """Tell the samplers which epoch begins."""
    for sampler in samplers:
        sampler.set_epoch(epoch)
