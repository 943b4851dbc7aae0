"""Fingerprints data by its length, its sampler's indices and some of its samples.

The results are "facts": named values or digests that a resumed run compares with stored ones.
"""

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
from raytrainer.data.map_style import fetch_samples
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.prebatched import WholeBatches
from raytrainer.data.resume.saved_position import seed_paths
from raytrainer.data.resume.source import BatchSource
from raytrainer.data.sampler_order import is_map_style, sampler_of
from raytrainer.identity.comparison import (
    Facts,
    SeriesFingerprint,
    digest,
    facts_match,
    fingerprint_values,
)
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.introspection.object_snapshot import ObjectSnapshot, is_user_defined
from raytrainer.utils.pytree import leaves, tensors_in
from raytrainer.utils.seeding import preserve_rng_state

_LOADED_SAMPLES = 16  # The samples that are loaded from a map-style dataset.
_COLLATED_SAMPLES = 2
_MAX_FIELDS = 32
_READINGS = 4  # How often a first batch is read to tell whether it is repeatable.
_NUMBERS = 1 << 16  # The most numbers that are read from each array of a sample.
_NUMBERS_IN_MEMORY = 1 << 20  # This is the limit for arrays that need no loading.
_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)
# The run's seed is left out, so that a branch or a trial gives the same facts.
_SEED_KEY = ("identity",)
# These are the data objects whose state an earlier fit in this process has advanced, by id.
_advanced_roots: WeakValueDictionary[int, Any] = WeakValueDictionary()


def data_facts(step_loader: StepLoader, data: Any, *, load_samples: bool) -> Facts:
    """Return a dataset's length and fingerprints, by which a resume detects changed data.

    The fingerprints cover the indices that select the samples, and the samples that are already in
    memory, so the loader is not iterated. With `load_samples`, a few samples are loaded and
    fingerprinted too.
    """
    facts: Facts = {
        "data length": step_loader.num_samples,
        **(step_loader.fingerprint() if load_samples else {}),
    }
    if (loader := _indexed_loader(data)) is None:
        return facts
    facts["the choice of rows"] = fingerprint_values(_row_selection(loader), _NUMBERS_IN_MEMORY)
    if (rows := _rows_in_memory(loader.dataset)) is not None:
        facts["the set of rows"] = fingerprint_values(rows, _NUMBERS_IN_MEMORY)
    has_custom_collate = loader.collate_fn not in (td.default_collate, td.default_convert)
    if load_samples and step_loader.num_samples and (rows is None or has_custom_collate):
        # Samples that cannot be loaded by index stay unknown. Training will raise any real error.
        with contextlib.suppress(Exception), preserve_rng_state(torch.device("cpu")):
            facts |= _load_sample_facts(loader)
    return facts


def describe_order(data: Any) -> str:
    """Return a short description of how a loader orders and batches its samples."""
    if (loader := _indexed_loader(data)) is None:
        return "its own"
    return type(sampler_of(loader)).__name__ + " with drop_last" * loader.drop_last


class FirstBatch:
    """Fingerprints an `IterableDataset`, or a user-defined sampler, by its first batch.

    Create this object before any data is read. The fingerprint is stored under a name that includes
    the settings on which the batch depends, such as the batch size. A resume with other settings
    therefore skips the comparison, instead of reporting changed data.
    """

    NAME = "the first batch"

    def __init__(self, loader: StepLoader, source: BatchSource) -> None:
        self._loader, self._source, self._initial_snapshot = loader, source, source.snapshot()

    @classmethod
    def for_loader(cls, loader: StepLoader) -> FirstBatch | None:
        """Return a `FirstBatch`, which fingerprints the loader's data by its first batch, or None.

        The result is None if raytrainer decides the order of the samples. It is also None if an
        earlier `fit` has changed the state of the dataset or sampler, since the first batch would
        then not identify the data.
        """
        source = loader.source
        if source is None or not source.has_own_order:
            return None
        return (
            None
            if any(id(root) in _advanced_roots for root in source.roots)
            else cls(loader, source)
        )

    def read(self, splitter: BatchSplitter) -> Facts:
        """Read the loader's first batch and return `{name: fingerprint}`, or `{}` if that fails."""
        with contextlib.suppress(Exception):  # The data may need the training's context.
            return self.facts(self._loader.first_batch(splitter))
        return {}

    def read_repeatable(self, splitter: BatchSplitter) -> Facts:
        """Read the first batch several times, and return its fingerprint only if it never varies.

        Otherwise return an empty dict. Two reads are not enough, since a few random samples may
        agree by chance.
        """
        facts, *others = (self.read(splitter) for _ in range(_READINGS))
        return {k: v for k, v in facts.items() if all(facts_match(v, o.get(k, {})) for o in others)}

    def facts(self, batch: Any) -> Facts:
        """Return `{name: fingerprint}` for a loader's first batch, which the caller has loaded.

        The name includes the batch size, and any worker count and seeds that the batch depends on.
        """
        size, rank_and_size = self._loader.batch_size, self._source.rank_and_size
        name = (
            self.NAME
            + f" of {size}" * bool(size)
            + "".join(f" on {n} workers" for n in rank_and_size[1:])
        )
        snapshot = self._initial_snapshot
        if seeds := [snapshot.digests[path] for path in seed_paths(snapshot)]:
            name += f" under the seeds {digest(seeds)['sha256'][:8]}"
        return {} if batch is None else {name: fingerprint_values(_leaf_values(batch), _NUMBERS)}

    def record_advanced_state(self) -> None:
        """Stop a later `fit` call from mistaking the effects of training for changed data.

        Call this after `fit`. If training changed the state of the dataset or sampler, a later
        `fit` in this process would get a different first batch. Such a dataset or sampler is
        marked, so that its first batch is no longer compared with the stored fingerprint.
        """
        source = self._source
        if (
            self._initial_snapshot.differences(source.snapshot())
            or self._initial_snapshot.iterators
        ):
            for root in source.roots:
                with contextlib.suppress(TypeError):  # A list has no state of its own.
                    _advanced_roots[id(root)] = root


def _indexed_loader(data: Any) -> td.DataLoader[Any] | None:
    """Return the `DataLoader` that `data` is or wraps if its dataset is map-style, or else None."""
    loader: Any = data.loader if isinstance(data, WholeBatches) else data
    return loader if is_map_style(loader) else None


def _row_selection(loader: td.DataLoader[Any]) -> Iterator[Any]:
    """Yield the indices and sampling weights that decide which samples a loader draws.

    They come from its sampler and from any `Subset` or `ConcatDataset`. They tell apart loaders
    over the same dataset, such as the folds of a cross-validation.
    """
    sampler = sampler_of(loader)
    if isinstance(sampler, td.SubsetRandomSampler):
        yield _as_array(sampler.indices)
    elif isinstance(sampler, td.WeightedRandomSampler):
        yield from (sampler.weights, sampler.num_samples)
    elif isinstance(sampler, _SEQUENCES):
        yield _as_array(sampler)
    else:  # The indices are sorted, since a user's sampler may shuffle them in place.
        attributes = (
            getattr(sampler, "__dict__", {}).values() if is_user_defined(type(sampler)) else ()
        )
        yield from (np.sort(np.asarray(value)) for value in attributes if _are_indices(value))
    pending = [loader.dataset]
    while pending:
        if isinstance(dataset := pending.pop(), td.Subset):
            pending.append(dataset.dataset)
            yield _as_array(dataset.indices)
        elif isinstance(dataset, td.ConcatDataset):
            pending += dataset.datasets
            yield list(dataset.cumulative_sizes)


def _are_indices(value: Any) -> bool:
    """Return whether the value is a one-dimensional sequence of integers."""
    if isinstance(value, list | tuple | range):
        return len(value) > 1 and all(isinstance(item, int | np.integer) for item in value)
    if isinstance(value, torch.Tensor):
        return value.ndim == 1 and value.dtype == torch.int64 and value.is_cpu
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "i"


def _as_array(indices: Any) -> Any:
    """Return indices as a tensor or an array, or as a flat list if they are ragged."""
    if torch.is_tensor(indices):
        return indices
    try:
        return np.asarray(indices)
    except ValueError:  # The indices are batches of different lengths.
        return list(leaves(indices))


def _rows_in_memory(dataset: Any) -> Iterable[Any] | None:
    """Return the tensors or values that an in-memory dataset holds, to fingerprint its contents.

    Return None if reading them would run user code. A long list gives only evenly spaced items, and
    a `Subset` gives the values of the whole dataset that it wraps.
    """
    if type(dataset) is td.Subset:
        return _rows_in_memory(dataset.dataset)
    if type(dataset) is td.TensorDataset:
        return dataset.tensors
    if type(dataset) in (list, tuple, range):
        return _leaf_values(list(dataset[:: len(dataset) // 1024 + 1]))
    return [dataset] if type(dataset) in (torch.Tensor, np.ndarray) else None


class _SampleFactsDataset(td.Dataset[Facts]):
    """Fingerprints a few evenly spaced samples of the user's dataset, loaded under fixed seeds.

    It is itself a dataset, whose only item is the dict of fingerprints, so that the loading can run
    in a `DataLoader` worker process.
    """

    def __init__(self, loader: td.DataLoader[Any]) -> None:
        self._dataset = loader.dataset
        self._collate = loader.collate_fn if loader.batch_sampler is not None else None
        self._generators = ObjectGenerators([loader.dataset, loader.collate_fn], code=True)

    def __getitem__(self, _: int) -> Facts:
        """Load a few samples of the user's dataset, and return their fingerprints by name.

        With a custom `collate_fn`, a small collated batch is fingerprinted too.
        """
        last = (length_of(self._dataset) or 1) - 1
        indices = sorted({round(last * n / (_LOADED_SAMPLES - 1)) for n in range(_LOADED_SAMPLES)})
        facts = _field_facts(map(self._load, indices), "the samples")
        if self._collate not in (None, td.default_collate):
            with contextlib.suppress(Exception):
                batch = self._generators.run_seeded(
                    _SEED_KEY, lambda: self._collate_samples(indices[:_COLLATED_SAMPLES])
                )
                facts |= _field_facts([batch], "the collated samples")
        return facts

    def _load(self, index: int) -> Any:
        """Load one sample, with all random generators seeded by its index."""
        loaded = self._generators.run_seeded(
            (*_SEED_KEY, index), lambda: fetch_samples(self._dataset, [index])
        )
        return loaded[0] if type(loaded) is list and len(loaded) == 1 else loaded

    def _collate_samples(self, indices: list[int]) -> Any:
        """Load the samples at `indices`, and collate them into a batch."""
        assert self._collate is not None
        return self._collate(fetch_samples(self._dataset, indices))


def _load_sample_facts(loader: td.DataLoader[Any]) -> Facts:
    """Load a few samples and return their fingerprints, leaving the dataset's state as it was.

    If the loader has worker processes, the samples are loaded in such a process too. Otherwise the
    dataset might open a file in this process, and all workers forked later would share the handle.
    """
    if loader.num_workers:
        in_subprocess = loader_workers.uncollated_loader(
            loader, _SampleFactsDataset(loader), batch_size=None, sampler=[0]
        )
        return dict(*loader_workers.seed_loader(in_subprocess, *_SEED_KEY))
    # Loading may change the objects, as when a data set numbers its labels as they come.
    roots = {
        str(n): root
        for n, root in enumerate([*_nested_datasets(loader.dataset), loader.collate_fn])
    }
    before = ObjectSnapshot(roots)
    if any(not isinstance(before.value(path), io.IOBase) for path in before.iterators):
        return {}
    try:
        return _SampleFactsDataset(loader)[0]
    finally:
        before.restore(ObjectSnapshot(roots), use_state_dict=False)


def _nested_datasets(dataset: Any, depth: int = 4) -> Iterator[Any]:
    """Yield a dataset and the datasets that it wraps."""
    yield dataset
    for value in getattr(dataset, "__dict__", {}).values() if depth else ():
        for item in value[:_LOADED_SAMPLES] if type(value) in (list, tuple) else [value]:
            if isinstance(item, td.Dataset):
                yield from _nested_datasets(item, depth - 1)


def _field_facts(samples: Iterable[Any], name: str) -> Facts:
    """Return one fingerprint for each top-level field of the samples, such as image and label.

    The fields are kept apart so that one that varies randomly does not prevent comparing the rest.
    """
    fingerprints: dict[str, SeriesFingerprint] = {}
    for sample in samples:
        # A key may be the user's text, so a dict's fields go by their sorted positions.
        items = (
            sorted(sample.items(), key=lambda item: str(item[0]))
            if type(sample) is dict
            else sample
        )
        parts = {f"the content of {name}": sample}
        if isinstance(items, list | tuple) and 0 < len(items) <= _MAX_FIELDS:
            parts = {f"field {number} of {name}": part for number, part in enumerate(items)}
        for field, part in parts.items():
            for value in _leaf_values(part):
                fingerprints.setdefault(field, SeriesFingerprint(_NUMBERS)).add(value)
    return {field: fingerprint.fact() for field, fingerprint in fingerprints.items()}


def _leaf_values(sample: Any) -> Iterator[Any]:
    """Yield the tensors, arrays and scalars in a sample, in a form that can be fingerprinted."""
    for leaf in islice(leaves(sample), _NUMBERS):
        if isinstance(leaf, torch.Tensor | np.ndarray | np.generic):
            yield leaf
        elif hasattr(leaf, "__array_interface__"):  # A PIL image has this, for example.
            yield np.asarray(leaf)
        else:
            yield from tensors_in(leaf, scalars=True) or [leaf]
