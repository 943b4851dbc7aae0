"""Data that is read through its own `__iter__`: every worker reads it all, and keeps its share."""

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
    seeding,
    with_epochs,
)
from raytrainer.data.sample_count import is_stacked, lists_samples, rows_in, sliced
from raytrainer.data.sampler_order import is_indexed, rows_of
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.introspection.object_snapshot import ObjectSnapshot
from raytrainer.utils import validation
from raytrainer.utils.pytree import CHECKSUM, checksum, fingerprint
from raytrainer.utils.seeding import Key, mix, preserved, reseed


@dataclass(frozen=True)
class WholeBatches:
    """A loader, or any iterable of batches, whose batches are dealt out whole and never cut."""

    loader: Iterable[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.loader, Iterable) or isinstance(self.loader, Iterator | str):
            fix = "use a DataLoader, or batches that can be gone through once for each epoch"
            validation.refuse("WholeBatches.loader", type(self.loader).__name__, fix)

    @property
    def batch_size(self) -> int | None:
        return getattr(self.loader, "batch_size", None)


def is_plain(loader: Any) -> bool:
    """Whether it gives just what its sampler, data set and `collate_fn` make."""
    if not isinstance(loader, td.DataLoader):
        return False
    for name in ("__iter__", "_get_iterator"):
        # torchdata's only adds a position, which a bookmark does without.
        if not getattr(type(loader), name).__module__.startswith(("torch.", "torchdata.")):
            return False
    return True


class PrebatchedLoader(ResumableLoader):
    """A batch is cut only if it still has the form that `default_collate` gave it."""

    def __init__(
        self, name: str, key: Key, loader: Any, care: ResumeOptions | None, whole: bool
    ) -> None:
        self._batches = _Batches(name, key, loader)
        super().__init__(self._batches, care)
        self.batch_size = batch_size_of(loader)
        self.samples = length_of(getattr(loader, "dataset", None))
        stacks = getattr(loader, "collate_fn", None) is td.default_collate
        self.sliceable = stacks and bool(self.batch_size) and not whole
        self.batches = length_of(loader)
        self._indexed = is_indexed(loader)
        self._lists_samples = type(loader) in (list, tuple) and lists_samples(
            [*loader[:1], *loader[-8:]]
        )

    def open(self, epoch: int, start: int, cut: BatchSplitter) -> Iterator[StepBatch]:
        first = True
        for window in self._windows(epoch, start, cut):
            lengths = [self._rows(batch) for batch in window]
            compared = cut.size > 1 and not self._indexed and is_compared(start)
            contents = fingerprint(window[0]) if first or compared else 0
            mark = (
                _joined(lengths, 0 if self._indexed else contents) if first or cut.size > 1 else 0
            )
            own = cut.at(start)
            if all(lengths):
                pieces = [
                    Microbatch(
                        n, high - low, sliced(window[index], low, high, lengths[index])
                    ).within(index, low)
                    for n, index, low, high in own.spans(lengths)
                ]
            else:
                pieces = [self._whole(n, window[n]).within(n) for n in own.whole(len(window))]
                lengths = []
            evidence = partial(self._batches.evidence, window)
            yield StepBatch(
                pieces,
                len(window),
                fingerprint=mark,
                contents=contents,
                lengths=lengths,
                evidence=evidence if self._indexed and cut.size > 1 else None,
                samples=window,
            )
            start, first = start + len(window), False

    def load(self, window: StepBatch, batch: int, start: int, stop: int) -> Collate:
        whole, rows = window.samples[batch], window.lengths[batch]
        return lambda low, high: Microbatch(
            0, high - low, sliced(whole, start + low, start + high, rows)
        )

    def _whole(self, number: int, batch: Any) -> Microbatch:
        if self._lists_samples and type(batch) is list:
            return Microbatch(number, len(batch), batch)
        return Microbatch.whole(number, batch)

    def _rows(self, batch: Any) -> int:
        """0 if it cannot be cut."""
        rows, size = rows_in(batch) if self.sliceable else None, self.batch_size or 1
        expected = rows in (size, (self.samples or 0) % size)
        return rows if rows and expected and is_stacked(batch, rows) else 0


class _Batches(BatchSource):
    def __init__(self, name: str, key: Key, loader: Any) -> None:
        super().__init__(name, key)
        self._loader, batcher = loader, getattr(loader, "batch_sampler", None)
        parts = (getattr(loader, "dataset", None), getattr(loader, "sampler", None), batcher)
        self.epochal = with_epochs(loader, *parts, getattr(batcher, "sampler", None))
        # A stream's generators may decide its order, so they are saved rather than seeded.
        owners = [parts[0], getattr(loader, "collate_fn", None)]
        indexed, loads = is_indexed(loader), isinstance(loader, td.DataLoader)
        self._generators = ObjectGenerators(owners if indexed else (), code=True)
        self._imprints = StreamSnapshots(name, loader, owners if loads and not indexed else ())
        self._fields, self.seeded = FieldFingerprinter(), bool(self._generators)
        stream = parts[0] if isinstance(parts[0], td.IterableDataset) else None
        self.roots = [each for each in (loader, stream, parts[1]) if each is not None]

    def imprint(self) -> ObjectSnapshot:
        return self._imprints.take()

    @property
    def can_pause(self) -> bool:
        return not self.seeded

    def evidence(self, batches: list[Any]) -> BatchEvidence:
        """Describe a step's batches, for comparing them with the other ranks'."""
        return BatchEvidence(self._fields.of(batches), self.indices)

    def close(self) -> None:
        self._generators.restore()

    def rows(self) -> int | None:
        return rows_of(self._loader.dataset) if is_indexed(self._loader) else None

    def read(self, epoch: int, start: int = 0, position: Any = None) -> Iterator[Any]:
        self._generators.restore()
        self.set_epoch(epoch)
        self._generators.find(reseeded=bool(self.epochal))
        self._follow(self._loader, position)
        sampler = getattr(self._loader, "sampler", None)
        if type(sampler) is td.RandomSampler and sampler.generator is None:
            return self._shuffled(sampler, epoch, start)
        return self._read(epoch, start)

    def _read(self, epoch: int, start: int) -> Iterator[Any]:
        """Its own generators are seeded once for the pass, since a thread may draw from them."""
        key = (*self.key, "order", epoch)
        self._generators.reseed(*key)
        with self._starting(key):
            batches = seeding(iter(self._loader), start, partial(reseed, *key))
            first = list(islice(batches, 1))
        yield from chain(first, batches)
        self._generators.restore()

    @contextlib.contextmanager
    def _starting(self, key: Key) -> Iterator[None]:
        """Note the sampler's first indices, and have each loader process seed its generators."""
        own, lent = vars(self._loader) if is_indexed(self._loader) else {}, dict[str, Any]()
        if type(batcher := own.get("batch_sampler")) is td.BatchSampler:
            lent["batch_sampler"] = FirstIndicesRecorder.of(batcher)
        if self._generators and own.get("num_workers"):
            lent["worker_init_fn"] = partial(
                _seed_process, self._generators, key, own["worker_init_fn"]
            )
        before = {name: own[name] for name in lent}
        own.update(lent)
        try:
            yield
        finally:
            own.update({name: each for name, each in before.items() if own[name] is lent[name]})
            self.indices = getattr(lent.get("batch_sampler"), "noted", None)

    def is_noisy(self) -> bool:
        dataset = self._loader.dataset
        with contextlib.suppress(Exception), preserved(torch.device("cpu")):  # 0 may be no index.
            generators = ObjectGenerators([dataset])
            return differ_throughout(
                *(generators.run(self.key, lambda: dataset[0]) for _ in range(2))
            )
        return False

    def _shuffled(self, sampler: td.RandomSampler, epoch: int, start: int) -> Iterator[Any]:
        """In a plain loader's order. It may be read by a thread, so no global generator will do."""
        generator = torch.Generator().manual_seed(mix(*self.key, "order", epoch))
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        sampler.generator = torch.Generator().manual_seed(seed)
        try:
            first = list(islice(batches := self._read(epoch, start), 1))
        finally:
            sampler.generator = None
        yield from chain(first, batches)


def _joined(lengths: list[int], contents: int) -> int:
    """Return the fingerprint of a step's batches. Its `checksum` is that of earlier releases."""
    return fingerprint([lengths, contents]) & ~CHECKSUM | checksum([lengths, contents & CHECKSUM])


def _seed_process(
    generators: ObjectGenerators, key: Key, users_own: Callable[[int], None] | None, number: int
) -> None:
    generators.reseed_own(*key, "process", number)
    if users_own is not None:
        users_own(number)
