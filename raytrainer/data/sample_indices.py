"""Finds the dataset index of each sample in `predict`, from the loader's sampler."""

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
from raytrainer.data.map_style import MapStyleLoader, fetch_samples
from raytrainer.data.sample_matching import SampleOrigins, digest, trace_origins
from raytrainer.data.sampler_order import is_map_style, sampler_of
from raytrainer.errors import ConfigError
from raytrainer.utils.pytree import copy_batch

_RANDOM_SAMPLERS = (td.RandomSampler, td.SubsetRandomSampler, td.WeightedRandomSampler)
_FIXED_SAMPLERS = (td.SequentialSampler, list, tuple, range, torch.Tensor, np.ndarray)
_COMPARED_BATCHES = 32
_COMPARED_EPOCHS = 24  # A shuffle of two samples repeats this often once in eight million times.


class SampleIndexer:
    """Records for each microbatch in `predict` which dataset indices its samples have.

    The constructor's `stored` flag means that `predict` writes the indices to its output files. It
    is then an error if the indices cannot be determined.
    """

    def __init__(self, step_loader: StepLoader, stored: bool) -> None:
        self._step_loader, self._writes_indices = step_loader, stored
        self._loader: Any = getattr(
            step_loader.source, "_loader", getattr(step_loader, "_loader", None)
        )
        loader: Any = self._loader
        indexed = is_map_style(loader)
        self._sampler = sampler_of(loader) if indexed else None
        # A loader's own `__iter__` hides which indices went into a batch.
        self._indices_hidden = stored and indexed and not isinstance(step_loader, MapStyleLoader)

    @property
    def indices_are_positions(self) -> bool:
        """Whether the n-th sample that the loader yields is sure to have dataset index n."""
        if not isinstance(self._loader, td.DataLoader):
            return True
        uses_default_collate = self._loader.collate_fn in (td.default_collate, td.default_convert)
        return uses_default_collate and type(self._sampler) in (td.SequentialSampler, type(None))

    def check(self) -> None:
        """Raise `ConfigError` if `predict` must write sample indices, but the loader hides them.

        A loader does so if it has a custom `__iter__` and a sampler that is not sequential.
        """
        if self._indices_hidden and type(self._sampler) is not td.SequentialSampler:
            raise self._unknown_indices_error("its sampler does not go through the data in order")

    def with_origins(
        self, number: int, step_batch: StepBatch, microbatch: Microbatch
    ) -> Microbatch:
        """Return `microbatch` with its `origin` field set to say which dataset samples it holds.

        `origin` is a `SampleOrigins`. It lists the samples that the `collate_fn` kept and, for a
        map-style dataset, their indices. `number` counts the steps of the `predict` call.
        """
        origins = microbatch.origin or SampleOrigins.unchanged(microbatch.samples)
        if isinstance(self._step_loader, MapStyleLoader):
            keys = step_batch.indices[microbatch.batch_index]
            if self._loader.batch_sampler is None:
                return self._item_with_origins(number, keys, microbatch)
            origins = replace(origins, keys=_plain_keys(keys[microbatch.start :][: origins.loaded]))
        elif self._indices_hidden:
            self._check_collate(number)
        return microbatch._replace(origin=origins)

    def is_shuffled(self) -> bool:
        """Return whether the loader's sampler gives the samples in a different order each epoch."""
        sampler, source = self._sampler, self._step_loader.source
        if not isinstance(self._step_loader, MapStyleLoader) or source is None:
            return False
        if isinstance(sampler, _RANDOM_SAMPLERS + _FIXED_SAMPLERS):
            return isinstance(sampler, _RANDOM_SAMPLERS)
        orders, batches = set(), 0
        for epoch in range(1, _COMPARED_EPOCHS + 1):
            first = list(islice(source.read(epoch), _COMPARED_BATCHES))
            orders.add(digest(first))
            if len(orders) > 1 or (batches := batches + len(first)) >= 2 * _COMPARED_BATCHES:
                break
        source.set_epoch(0)
        return len(orders) > 1

    def _item_with_origins(self, number: int, key: Any, microbatch: Microbatch) -> Microbatch:
        """Return `microbatch` with its `origin` field set to its samples' dataset indices.

        This is for a `DataLoader` with `batch_size=None`, whose dataset makes a whole batch from
        each `key` that the sampler yields. `key` is one index or a list of indices. `number` is the
        batch's position among the batches of the `predict` call.
        """
        if isinstance(key, list | range) or getattr(key, "ndim", 0) == 1:
            if (
                microbatch.is_count_exact
                and microbatch.samples != len(key)
                and self._writes_indices
            ):
                raise ConfigError(
                    f"output: the data set gave {microbatch.samples} samples for {len(key)} "
                    "indices, so their indices are unknown. Give the DataLoader a batch_sampler."
                )
            origins = replace(SampleOrigins.unchanged(len(key)), keys=_plain_keys(key))
            return microbatch._replace(origin=origins, is_count_exact=True)
        if _plain_keys([key]) == [number]:
            return microbatch._replace(origin=SampleOrigins.unchanged(microbatch.samples))
        if self._writes_indices and microbatch.samples > 1:
            raise ConfigError(
                "output: the data set's items are whole batches, which the sampler takes out of "
                "order, so their samples have no index. Remove shuffle or the sampler."
            )
        keys = _plain_keys([key] * microbatch.samples)
        return microbatch._replace(
            origin=replace(SampleOrigins.unchanged(microbatch.samples), keys=keys)
        )

    def _check_collate(self, number: int) -> None:
        """Raise `ConfigError` if the `collate_fn` drops or reorders samples of batch `number`."""
        loader, size = self._loader, self._step_loader.batch_size
        if loader.collate_fn is td.default_collate or not size:
            return
        indices = list(range(len(loader.dataset))[number * size :][:size])
        order: Sequence[int] = range(len(indices))
        with contextlib.suppress(Exception):  # The subclass may load and collate in other ways.
            samples = fetch_samples(loader.dataset, indices)
            batch = loader.collate_fn(copy_batch(samples))
            _, origins = trace_origins(loader.collate_fn, samples, batch)
            order = origins.order
        if list(order) != list(range(len(indices))):
            raise self._unknown_indices_error("its collate_fn drops or reorders samples")

    def _unknown_indices_error(self, reason: str) -> ConfigError:
        """Return the error for a loader whose `__iter__` hides the sample indices."""
        return ConfigError(
            f"output: the {type(self._loader).__name__} has an __iter__ of its own and {reason}, "
            "so the samples' indices are unknown. Use a plain DataLoader, which may do both."
        )


def _plain_keys(keys: Sequence[Any]) -> list[Any] | None:
    """Return a sampler's keys as a list if all are integers or all are strings, or else None."""
    plain = [key.item() if getattr(key, "ndim", None) == 0 else key for key in keys]
    return plain if set(map(type, plain)) in ({int}, {str}) else None
