"""Fingerprint data by what it gives: its length, its sampler's indices and some of its samples."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils import data as td

from raytrainer.data import loader_workers
from raytrainer.data.loader import StepLoader, length_of
from raytrainer.data.map_style import samples_at
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.prebatched import WholeBatches
from raytrainer.data.resume.epochs import seeds_in
from raytrainer.data.resume.source import BatchSource
from raytrainer.data.sampler_order import is_indexed, sampler_of
from raytrainer.identity.facts import Facts, SeriesFingerprint, agree, digest, summary
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.introspection.object_snapshot import ObjectSnapshot, is_users
from raytrainer.utils.pytree import leaves, tensors_in
from raytrainer.utils.seeding import preserved

_SAMPLES = 16  # That are loaded from a data set with indices.
_COLLATED = 2
_FIELDS = 32
_READINGS = 4
_NUMBERS = 1 << 16  # Of each array in a sample.
_NUMBERS_IN_MEMORY = 1 << 20  # Of each tensor, or list of indices, that can be read directly.
_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)
_KEY = ("identity",)  # No run's seed, so that a branch or a trial gives the same facts.
_advanced: WeakValueDictionary[int, Any] = WeakValueDictionary()


def data_facts(feed: StepLoader, data: Any, *, loads: bool) -> Facts:
    """Return the facts that need no pass over the data. With `loads`, a few samples are loaded."""
    found: Facts = {"data length": feed.samples, **(feed.fingerprint() if loads else {})}
    if (loader := _indexed_loader(data)) is None:
        return found
    found["the choice of rows"] = summary(_indices(loader), _NUMBERS_IN_MEMORY)
    if (rows := _rows_in_memory(loader.dataset)) is not None:
        found["the set of rows"] = summary(rows, _NUMBERS_IN_MEMORY)
    collates = loader.collate_fn not in (td.default_collate, td.default_convert)
    if loads and feed.samples and (rows is None or collates):
        # What cannot be loaded by a number stays unknown. A real error shows in the training.
        with contextlib.suppress(Exception), preserved(torch.device("cpu")):
            found |= _loaded(loader)
    return found


def describe_order(data: Any) -> str:
    """Return a few words for how a loader orders and batches its samples."""
    if (loader := _indexed_loader(data)) is None:
        return "its own"
    return type(sampler_of(loader)).__name__ + " with drop_last" * loader.drop_last


class FirstBatch:
    """Fingerprints a stream, or a sampler of the user's, by its first batch.

    Create it before anything is read. The facts are named after all that the batch depends on
    besides the data, so they are not compared once that has changed.
    """

    NAME = "the first batch"

    def __init__(self, feed: StepLoader, source: BatchSource) -> None:
        self._feed, self._source, self._built = feed, source, source.imprint()

    @classmethod
    def of(cls, feed: StepLoader) -> FirstBatch | None:
        """Return None if the first batch would tell nothing, or nothing about the data as built."""
        source = feed.source
        if source is None or not source.has_own_order:
            return None
        return None if any(id(root) in _advanced for root in source.roots) else cls(feed, source)

    def read(self, cut: BatchSplitter) -> Facts:
        with contextlib.suppress(Exception):  # Such as data that needs the training's context.
            return self.facts(self._feed.first_batch(cut))
        return {}

    def read_repeatable(self, cut: BatchSplitter) -> Facts:
        """Return the facts if several readings agree. A few random samples may agree once."""
        facts, *others = (self.read(cut) for _ in range(_READINGS))
        return {k: v for k, v in facts.items() if all(agree(v, o.get(k, {})) for o in others)}

    def facts(self, batch: Any) -> Facts:
        size, place = self._feed.batch_size, self._source.place
        name = (
            self.NAME + f" of {size}" * bool(size) + "".join(f" on {n} workers" for n in place[1:])
        )
        if seeds := [self._built.digests[path] for path in seeds_in(self._built)]:
            name += f" under the seeds {digest(seeds)['sha256'][:8]}"
        return {} if batch is None else {name: summary(_values(batch), _NUMBERS)}

    def note_advance(self) -> None:
        """After a fit, remember the objects whose state it has moved on."""
        source = self._source
        if self._built.differences(source.imprint()) or self._built.iterators:
            for root in source.roots:
                with contextlib.suppress(TypeError):  # A list has no state of its own.
                    _advanced[id(root)] = root


def _indexed_loader(data: Any) -> td.DataLoader[Any] | None:
    loader: Any = data.loader if isinstance(data, WholeBatches) else data
    return loader if is_indexed(loader) else None


def _indices(loader: td.DataLoader[Any]) -> Iterator[Any]:
    """Yield what selects rows, as the folds of a cross-validation do."""
    sampler = sampler_of(loader)
    if isinstance(sampler, td.SubsetRandomSampler):
        yield _as_array(sampler.indices)
    elif isinstance(sampler, td.WeightedRandomSampler):
        yield from (sampler.weights, sampler.num_samples)
    elif isinstance(sampler, _SEQUENCES):
        yield _as_array(sampler)
    else:  # Sorted, since a sampler of the user's may shuffle its indices in place.
        held = getattr(sampler, "__dict__", {}).values() if is_users(type(sampler)) else ()
        yield from (np.sort(np.asarray(each)) for each in held if _are_indices(each))
    waiting = [loader.dataset]
    while waiting:
        if isinstance(dataset := waiting.pop(), td.Subset):
            waiting.append(dataset.dataset)
            yield _as_array(dataset.indices)
        elif isinstance(dataset, td.ConcatDataset):
            waiting += dataset.datasets
            yield list(dataset.cumulative_sizes)


def _are_indices(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return len(value) > 1 and all(isinstance(each, int | np.integer) for each in value)
    if isinstance(value, torch.Tensor):
        return value.ndim == 1 and value.dtype == torch.int64 and value.is_cpu
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "i"


def _as_array(indices: Any) -> Any:
    if torch.is_tensor(indices):
        return indices
    try:
        return np.asarray(indices)
    except ValueError:  # Batches of several lengths.
        return list(leaves(indices))


def _rows_in_memory(dataset: Any) -> Iterable[Any] | None:
    """Return the values of a data set whose rows can be read without running the user's code."""
    if type(dataset) is td.Subset:
        return _rows_in_memory(dataset.dataset)
    if type(dataset) is td.TensorDataset:
        return dataset.tensors
    if type(dataset) in (list, tuple, range):
        return _values(list(dataset[:: len(dataset) // 1024 + 1]))
    return [dataset] if type(dataset) in (torch.Tensor, np.ndarray) else None


class _Sampling(td.Dataset[Facts]):
    """Load evenly spaced samples under fixed seeds, and give their facts as its only item."""

    def __init__(self, loader: td.DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._collate = loader.collate_fn if loader.batch_sampler is not None else None
        self._generators = ObjectGenerators([loader.dataset, loader.collate_fn], code=True)

    def __getitem__(self, _: int) -> Facts:
        last = (length_of(self._dataset) or 1) - 1
        indices = sorted({round(last * n / (_SAMPLES - 1)) for n in range(_SAMPLES)})
        found = _fields(map(self._load, indices), "the samples")
        if self._collate not in (None, td.default_collate):
            with contextlib.suppress(Exception):
                batch = self._generators.run(_KEY, lambda: self._batch(indices[:_COLLATED]))
                found |= _fields([batch], "the collated samples")
        return found

    def _load(self, index: int) -> Any:
        loaded = self._generators.run((*_KEY, index), lambda: samples_at(self._dataset, [index]))
        return loaded[0] if type(loaded) is list and len(loaded) == 1 else loaded

    def _batch(self, indices: list[int]) -> Any:
        assert self._collate is not None
        return self._collate(samples_at(self._dataset, indices))


def _loaded(loader: td.DataLoader[Any]) -> Facts:
    """Use loader processes if the loader does: a file opened before a fork would be shared."""
    if loader.num_workers:
        apart = loader_workers.like(loader, _Sampling(loader), batch_size=None, sampler=[0])
        return dict(*loader_workers.seeded(apart, *_KEY))
    # Loading may change the objects, as when a data set numbers its labels as they come.
    roots = {str(n): each for n, each in enumerate([*_parts(loader.dataset), loader.collate_fn])}
    before = ObjectSnapshot(roots)
    if any(not isinstance(before.value(path), io.IOBase) for path in before.iterators):
        return {}
    try:
        return _Sampling(loader)[0]
    finally:
        before.put_back(ObjectSnapshot(roots), own=False)


def _parts(dataset: Any, depth: int = 4) -> Iterator[Any]:
    """Yield a data set and those that it wraps."""
    yield dataset
    for held in getattr(dataset, "__dict__", {}).values() if depth else ():
        for each in held[:_SAMPLES] if type(held) in (list, tuple) else [held]:
            if isinstance(each, td.Dataset):
                yield from _parts(each, depth - 1)


def _fields(samples: Iterable[Any], name: str) -> Facts:
    """Summarise each top-level field apart, so that a random one does not hide the others."""
    found: dict[str, SeriesFingerprint] = {}
    for sample in samples:
        # A key may be the user's text, so a dict's fields go by their sorted positions.
        items = (
            sorted(sample.items(), key=lambda item: str(item[0]))
            if type(sample) is dict
            else sample
        )
        parts = {f"the content of {name}": sample}
        if isinstance(items, list | tuple) and 0 < len(items) <= _FIELDS:
            parts = {f"field {number} of {name}": part for number, part in enumerate(items)}
        for field, part in parts.items():
            for value in _values(part):
                found.setdefault(field, SeriesFingerprint(_NUMBERS)).add(value)
    return {field: each.fact() for field, each in found.items()}


def _values(sample: Any) -> Iterator[Any]:
    for leaf in islice(leaves(sample), _NUMBERS):
        if isinstance(leaf, torch.Tensor | np.ndarray | np.generic):
            yield leaf
        elif hasattr(leaf, "__array_interface__"):  # Such as a PIL image.
            yield np.asarray(leaf)
        else:
            yield from tensors_in(leaf, scalars=True) or [leaf]
