"""What a loader's sampler says about the index of each sample that `predict` is given."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as td

from raytrainer.data.loader import Microbatch, StepBatch, StepLoader
from raytrainer.data.map_style import MapStyleLoader, samples_at
from raytrainer.data.sample_matching import SampleOrigins, digest, traced
from raytrainer.data.sampler_order import is_indexed, sampler_of
from raytrainer.errors import ConfigError
from raytrainer.utils.pytree import copied

_RANDOM = (td.RandomSampler, td.SubsetRandomSampler, td.WeightedRandomSampler)
_WRITTEN_OUT = (td.SequentialSampler, list, tuple, range, torch.Tensor, np.ndarray)
_COMPARED_BATCHES = 32
_COMPARED_EPOCHS = 24  # A shuffle of two samples repeats this often once in eight million times.


class SampleIndexer:
    """Gives each microbatch of a feed its `SampleOrigins`. `stored` says that the indices are written."""

    def __init__(self, feed: StepLoader, stored: bool) -> None:
        self._feed, self._stored = feed, stored
        self._loader: Any = getattr(feed.source, "_loader", getattr(feed, "_loader", None))
        loader: Any = self._loader
        indexed = is_indexed(loader)
        self._sampler = sampler_of(loader) if indexed else None
        # Its own `__iter__` hides which indices went into a batch.
        self._hidden = stored and indexed and not isinstance(feed, MapStyleLoader)

    @property
    def are_positions(self) -> bool:
        """Whether each sample's index is sure to be its position among the collated rows."""
        if not isinstance(self._loader, td.DataLoader):
            return True
        stacks = self._loader.collate_fn in (td.default_collate, td.default_convert)
        return stacks and type(self._sampler) in (td.SequentialSampler, type(None))

    def check(self) -> None:
        """Refuse a loader whose indices cannot be known."""
        if self._hidden and type(self._sampler) is not td.SequentialSampler:
            raise self._refusal("its sampler does not go through the data in order")

    def labelled(self, number: int, window: StepBatch, piece: Microbatch) -> Microbatch:
        """Return the microbatch of window `number`, with its `SampleOrigins` as its `origin`."""
        origins = piece.origin or SampleOrigins.unchanged(piece.samples)
        if isinstance(self._feed, MapStyleLoader):
            keys = window.indices[piece.of]
            if self._loader.batch_sampler is None:
                return self._labelled_item(number, keys, piece)
            origins = replace(origins, keys=_plain(keys[piece.start :][: origins.loaded]))
        elif self._hidden:
            self._check_collate(number)
        return piece._replace(origin=origins)

    def is_shuffled(self) -> bool:
        """Return whether the order changes with the epoch, so that the user cannot know it."""
        sampler, source = self._sampler, self._feed.source
        if not isinstance(self._feed, MapStyleLoader) or source is None:
            return False
        if isinstance(sampler, _RANDOM + _WRITTEN_OUT):
            return isinstance(sampler, _RANDOM)
        orders, batches = set(), 0
        for epoch in range(1, _COMPARED_EPOCHS + 1):
            first = list(islice(source.read(epoch), _COMPARED_BATCHES))
            orders.add(digest(first))
            if len(orders) > 1 or (batches := batches + len(first)) >= 2 * _COMPARED_BATCHES:
                break
        source.set_epoch(0)
        return len(orders) > 1

    def _labelled_item(self, number: int, key: Any, piece: Microbatch) -> Microbatch:
        """With `batch_size=None`, the data set makes a batch of one index or of a list."""
        if isinstance(key, list | range) or getattr(key, "ndim", 0) == 1:
            if piece.counted and piece.samples != len(key) and self._stored:
                raise ConfigError(
                    f"output: the data set gave {piece.samples} samples for {len(key)} indices, "
                    "so their indices are unknown. Give the DataLoader a batch_sampler."
                )
            origins = replace(SampleOrigins.unchanged(len(key)), keys=_plain(key))
            return piece._replace(origin=origins, counted=True)
        if _plain([key]) == [number]:
            return piece._replace(origin=SampleOrigins.unchanged(piece.samples))
        if self._stored and piece.samples > 1:
            raise ConfigError(
                "output: the data set's items are whole batches, which the sampler takes out of "
                "order, so their samples have no index. Remove shuffle or the sampler."
            )
        keys = _plain([key] * piece.samples)
        return piece._replace(origin=replace(SampleOrigins.unchanged(piece.samples), keys=keys))

    def _check_collate(self, number: int) -> None:
        loader, size = self._loader, self._feed.batch_size
        if loader.collate_fn is td.default_collate or not size:
            return
        indices = list(range(len(loader.dataset))[number * size :][:size])
        order: Sequence[int] = range(len(indices))
        with contextlib.suppress(Exception):  # The subclass may load and collate in other ways.
            samples = samples_at(loader.dataset, indices)
            order = traced(loader.collate_fn, samples, loader.collate_fn(copied(samples)))[1].order
        if list(order) != list(range(len(indices))):
            raise self._refusal("its collate_fn drops or reorders samples")

    def _refusal(self, why: str) -> ConfigError:
        return ConfigError(
            f"output: the {type(self._loader).__name__} has an __iter__ of its own and {why}, so "
            "the samples' indices are unknown. Use a plain DataLoader, which may do both."
        )


def _plain(keys: Sequence[Any]) -> list[Any] | None:
    """Return keys that are all integers or all strings. Any others cannot serve as an index."""
    plain = [key.item() if getattr(key, "ndim", None) == 0 else key for key in keys]
    return plain if set(map(type, plain)) in ({int}, {str}) else None
