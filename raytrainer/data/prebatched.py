"""Loads data that makes its batches in its own `__iter__`, such as a `DataLoader` subclass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils import data as td

from raytrainer.data.loader import (
    Collate,
    Microbatch,
    ResumableLoader,
    StepBatch,
    batch_size_of,
    length_of,
)
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.rank_agreement import (
    BatchEvidence,
    FieldFingerprinter,
    FirstIndicesRecorder,
    differ_throughout,
    is_compared,
)
from raytrainer.data.resume.source import (
    BatchSource,
    ResumeOptions,
    StreamSnapshots,
    seed_each_batch,
    with_set_epoch,
)
from raytrainer.data.sample_count import is_stacked, lists_samples, rows_in, slice_batch
from raytrainer.data.sampler_order import dataset_digest, is_map_style
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.introspection.object_snapshot import ObjectSnapshot
from raytrainer.utils import validation
from raytrainer.utils.hashing import CHECKSUM_MASK, checksum, fingerprint
from raytrainer.utils.seeding import Key, derive_seed, preserve_rng_state, reseed


@dataclass(frozen=True)
class WholeBatches:
    """Wraps a loader whose batches must not be split: each batch goes intact to one worker.

    A step has `grad_accumulation` batches, so at most that many workers have work.

    Args:
        loader: A `DataLoader`, or any iterable of batches that can be iterated once for each epoch.

    Raises:
        ConfigError: If `loader` is an iterator, a string or not iterable.
    """

    loader: Iterable[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.loader, Iterable) or isinstance(self.loader, Iterator | str):
            fix = "use a DataLoader, or batches that can be gone through once for each epoch"
            validation.refuse("WholeBatches.loader", type(self.loader).__name__, fix)

    @property
    def batch_size(self) -> int | None:
        """The wrapped loader's `batch_size`, or None if it has none."""
        return getattr(self.loader, "batch_size", None)


def is_plain(loader: Any) -> bool:
    """Return whether `loader` is a `DataLoader` that iterates in torch's standard way.

    Its batches then come only from its sampler, dataset and `collate_fn`. A subclass with its own
    `__iter__` or `_get_iterator` does not qualify, unless that method is torchdata's.
    """
    if not isinstance(loader, td.DataLoader):
        return False
    for name in ("__iter__", "_get_iterator"):
        # torchdata's override only adds a position, which `LoaderState` does not need.
        if not getattr(type(loader), name).__module__.startswith(("torch.", "torchdata.")):
            return False
    return True


class PrebatchedLoader(ResumableLoader):
    """Makes this rank's microbatches from a loader that builds its batches in a custom `__iter__`.

    Every rank iterates the whole loader, and discards the other ranks' samples. A batch is split
    only if it still has the form that `default_collate` gave it. Otherwise the step's batches are
    assigned to the ranks intact.
    """

    def __init__(
        self, name: str, key: Key, loader: Any, options: ResumeOptions | None, whole_batches: bool
    ) -> None:
        self._source = _PrebatchedSource(name, key, loader)
        super().__init__(self._source, options)
        self.batch_size = batch_size_of(loader)
        self.num_samples = length_of(getattr(loader, "dataset", None))
        uses_default_collate = getattr(loader, "collate_fn", None) is td.default_collate
        self.sliceable = uses_default_collate and bool(self.batch_size) and not whole_batches
        self.batches_per_epoch = length_of(loader)
        self._is_map_style = is_map_style(loader)
        self._lists_samples = type(loader) in (list, tuple) and lists_samples(
            [*loader[:1], *loader[-8:]]
        )

    def open(self, epoch: int, start: int, splitter: BatchSplitter) -> Iterator[StepBatch]:
        is_first = True
        for batches in self._read_steps(epoch, start, splitter):
            lengths = [self._splittable_rows(batch) for batch in batches]
            compares_contents = (
                splitter.world_size > 1 and not self._is_map_style and is_compared(start)
            )
            contents = fingerprint(batches[0]) if is_first or compares_contents else 0
            step_fingerprint = (
                _step_fingerprint(lengths, 0 if self._is_map_style else contents)
                if is_first or splitter.world_size > 1
                else 0
            )
            step_splitter = splitter.for_step(start)
            if all(lengths):
                microbatches = [
                    Microbatch(
                        n, high - low, slice_batch(batches[index], low, high, lengths[index])
                    ).placed_at(index, low)
                    for n, index, low, high in step_splitter.spans(lengths)
                ]
            else:
                microbatches = [
                    self._as_microbatch(n, batches[n]).placed_at(n)
                    for n in step_splitter.assigned_batches(len(batches))
                ]
                lengths = []
            evidence = partial(self._source.evidence, batches)
            yield StepBatch(
                microbatches,
                len(batches),
                fingerprint=step_fingerprint,
                content_fingerprint=contents,
                lengths=lengths,
                evidence=evidence if self._is_map_style and splitter.world_size > 1 else None,
                samples=batches,
            )
            start, is_first = start + len(batches), False

    def reload_samples(self, step_batch: StepBatch, batch: int, start: int, stop: int) -> Collate:
        collated, rows = step_batch.samples[batch], step_batch.lengths[batch]
        return lambda low, high: Microbatch(
            0, high - low, slice_batch(collated, start + low, start + high, rows)
        )

    def _as_microbatch(self, number: int, batch: Any) -> Microbatch:
        """Wrap a whole collated batch as a single microbatch, for a batch that cannot be split."""
        if self._lists_samples and type(batch) is list:
            return Microbatch(number, len(batch), batch)
        return Microbatch.from_batch(number, batch)

    def _splittable_rows(self, batch: Any) -> int:
        """Return a collated batch's number of samples, or 0 if it cannot be sliced by sample."""
        rows, size = rows_in(batch) if self.sliceable else None, self.batch_size or 1
        is_expected = rows in (size, (self.num_samples or 0) % size)
        return rows if rows and is_expected and is_stacked(batch, rows) else 0


class _PrebatchedSource(BatchSource):
    """Reads collated batches through the loader's own `__iter__`, with its randomness seeded."""

    def __init__(self, name: str, key: Key, loader: Any) -> None:
        super().__init__(name, key)
        self._loader, batch_sampler = loader, getattr(loader, "batch_sampler", None)
        parts = (getattr(loader, "dataset", None), getattr(loader, "sampler", None), batch_sampler)
        self.epoch_aware = with_set_epoch(loader, *parts, getattr(batch_sampler, "sampler", None))
        # A stream's generators may decide its order, so they are saved rather than seeded.
        owners = [parts[0], getattr(loader, "collate_fn", None)]
        indexed, is_data_loader = is_map_style(loader), isinstance(loader, td.DataLoader)
        self._generators = ObjectGenerators(owners if indexed else (), code=True)
        self._snapshots = StreamSnapshots(
            name, loader, owners if is_data_loader and not indexed else ()
        )
        self._fingerprinter, self.seeded = FieldFingerprinter(), bool(self._generators)
        stream = parts[0] if isinstance(parts[0], td.IterableDataset) else None
        self.roots = [root for root in (loader, stream, parts[1]) if root is not None]

    def snapshot(self) -> ObjectSnapshot:
        return self._snapshots.take()

    @property
    def can_pause(self) -> bool:
        return not self.seeded

    def evidence(self, batches: list[Any]) -> BatchEvidence:
        """Return fingerprints of a step's batches and sampler indices, to compare across ranks."""
        return BatchEvidence(self._fingerprinter.fingerprints(batches), self.indices)

    def end_epoch_early(self) -> None:
        self._generators.restore()

    def close(self) -> None:
        self._generators.restore()

    def rows_digest(self) -> int | None:
        return dataset_digest(self._loader.dataset) if is_map_style(self._loader) else None

    def read_all(self, epoch: int, start: int, position: Any) -> Iterator[Any]:
        self._generators.restore()
        self.set_epoch(epoch)
        self._generators.discover(reseeded=bool(self.epoch_aware))
        self._track_stream(self._loader, position)
        sampler = getattr(self._loader, "sampler", None)
        if type(sampler) is td.RandomSampler and sampler.generator is None:
            return self._read_shuffled(sampler, epoch, start)
        return self._read_seeded(epoch, start)

    def _read_seeded(self, epoch: int, start: int) -> Iterator[Any]:
        """Yield the epoch's batches, seeding the global random generators before reading each.

        Random generators that belong to the dataset or the `collate_fn` are seeded only once per
        epoch, since a background thread may draw from them.
        """
        key = (*self.key, "order", epoch)
        self._generators.reseed(*key)
        with self._patch_loader(key):
            batches = seed_each_batch(iter(self._loader), start, partial(reseed, *key))
            first = list(islice(batches, 1))
        yield from chain(first, batches)
        self._generators.restore()

    @contextlib.contextmanager
    def _patch_loader(self, key: Key) -> Iterator[None]:
        """Patch the user's map-style `DataLoader` to record its order and to seed its workers.

        The patches last for the `with` block, in which the caller starts an epoch. One stores a
        hash of the sampler's first batch of indices in `self.indices`, to compare across ranks. The
        other seeds the dataset's random generators in each worker process.
        """
        attributes = vars(self._loader) if is_map_style(self._loader) else {}
        patches: dict[str, Any] = {}
        if type(batch_sampler := attributes.get("batch_sampler")) is td.BatchSampler:
            patches["batch_sampler"] = FirstIndicesRecorder.wrapping(batch_sampler)
        if self._generators and attributes.get("num_workers"):
            patches["worker_init_fn"] = partial(
                _seed_process, self._generators, key, attributes["worker_init_fn"]
            )
        originals = {name: attributes[name] for name in patches}
        attributes.update(patches)
        try:
            yield
        finally:
            attributes.update(
                {
                    name: value
                    for name, value in originals.items()
                    if attributes[name] is patches[name]
                }
            )
            self.indices = getattr(patches.get("batch_sampler"), "first_indices", None)

    def is_noisy(self) -> bool:
        dataset = self._loader.dataset
        # The dataset may not accept 0 as an index.
        with contextlib.suppress(Exception), preserve_rng_state(torch.device("cpu")):
            generators = ObjectGenerators([dataset])
            return differ_throughout(
                *(generators.run_seeded(self.key, lambda: dataset[0]) for _ in range(2))
            )
        return False

    def _read_shuffled(self, sampler: td.RandomSampler, epoch: int, start: int) -> Iterator[Any]:
        """Yield the epoch's batches in the order that a plain shuffling `DataLoader` would have.

        `sampler` gets a seeded generator of its own. A background thread may iterate the sampler,
        so draws from the global generator would not be reproducible.
        """
        generator = torch.Generator().manual_seed(derive_seed(*self.key, "order", epoch))
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        sampler.generator = torch.Generator().manual_seed(seed)
        try:
            first = list(islice(batches := self._read_seeded(epoch, start), 1))
        finally:
            sampler.generator = None
        yield from chain(first, batches)


def _step_fingerprint(lengths: list[int], contents: int) -> int:
    """Combine the lengths of a step's batches and a fingerprint of their contents into one hash.

    The bits under `CHECKSUM_MASK` are computed separately, so that they stay equal to the checksums
    that existing runs have stored.
    """
    return fingerprint([lengths, contents]) & ~CHECKSUM_MASK | checksum(
        [lengths, contents & CHECKSUM_MASK]
    )


def _seed_process(
    generators: ObjectGenerators,
    key: Key,
    user_init_fn: Callable[[int], None] | None,
    worker_id: int,
) -> None:
    """Seed the data's random `generators` in a `DataLoader` process, then call `user_init_fn`."""
    generators.reseed_objects(*key, "process", worker_id)
    if user_init_fn is not None:
        user_init_fn(worker_id)
