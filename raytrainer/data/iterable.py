"""A `DataLoader` over an `IterableDataset`. Every worker reads it all, and keeps its share."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from raytrainer.data import loader_workers
from raytrainer.data.collate import Collator
from raytrainer.data.fingerprint import FieldMarks, columns_of_samples, field_marks
from raytrainer.data.loader import Collate, Microbatch, ResumableLoader, StepBatch, length_of
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.rank_agreement import is_compared
from raytrainer.data.resume.source import (
    BatchSource,
    ResumeOptions,
    StreamSnapshots,
    seeding,
    with_epochs,
)
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.introspection.object_snapshot import ObjectSnapshot
from raytrainer.utils.pytree import fingerprint
from raytrainer.utils.seeding import Key, reseed


class IterableLoader(ResumableLoader):
    def __init__(
        self, name: str, key: Key, loader: DataLoader[Any], care: ResumeOptions | None, whole: bool
    ) -> None:
        super().__init__(_Samples(name, key, loader), care)
        self._collate = Collator(loader.collate_fn)
        self._generators = ObjectGenerators([loader.collate_fn], code=True)
        self.batch_size = loader.batch_size
        self.sliceable = loader.batch_size is not None and not whole
        self.samples = length_of(loader.dataset)
        # Each loader process ends with a short batch of its own, which `len` does not count.
        self.batches = length_of(loader) if loader.num_workers <= 1 else None

    def open(self, epoch: int, start: int, cut: BatchSplitter) -> Iterator[StepBatch]:
        first = True
        for window in self._windows(epoch, start, cut):
            lengths = [len(batch) if self.batch_size else 1 for batch in window]
            compared = window[0] if first or (cut.size > 1 and is_compared(start)) else None
            mark = fingerprint([lengths, compared]) if first or cut.size > 1 else 0
            pieces = list(self._cut(window, lengths, (*self.key, epoch, start), cut.at(start)))
            lengths *= self.sliceable
            yield StepBatch(pieces, len(window), fingerprint=mark, lengths=lengths, samples=window)
            start, first = start + len(window), False

    def load(self, window: StepBatch, batch: int, start: int, stop: int) -> Collate:
        seeded = partial(self._generators.run, (*self.key, "again"))
        return self._collate.ranges(window.samples[batch][start:stop], seeded)

    def _cut(
        self, window: list[Any], lengths: list[int], key: Key, cut: BatchSplitter
    ) -> Iterator[Microbatch]:
        wholes = ((number, number, 0, lengths[number]) for number in cut.whole(len(window)))
        for number, index, low, high in cut.spans(lengths) if self.sliceable else wholes:
            batch = window[index]
            if self.batch_size is None:
                collate = partial(self._collate.ready, number, batch)
            else:
                others = partial(_without, batch, low, high)
                collator = self._collate.traced if cut.traced else self._collate
                collate = partial(collator, number, batch[low:high], high - low, others)
            yield self._generators.run((*key, number), collate).within(index, low)


class _Samples(BatchSource):
    """Its batches are lists of samples that are yet to be collated."""

    def __init__(self, name: str, key: Key, loader: DataLoader[Any]) -> None:
        super().__init__(name, key)
        self._loader, self.epochal = loader, with_epochs(loader.dataset)
        self._imprints = StreamSnapshots(f"{name}.dataset", loader.dataset, [loader.dataset])
        self.roots = [loader.dataset]
        self._raw: DataLoader[Any] | None = None
        # Processes that persist would not hear of a new epoch, so for those they are started anew.
        self.hides_state = loader.persistent_workers and not self.epochal

    def imprint(self) -> ObjectSnapshot:
        return self._imprints.take()

    @property
    def may_remember(self) -> bool:
        """What a pass leaves in loader processes ends with them."""
        return super().may_remember and (not self._loader.num_workers or bool(self.epochal))

    def fields(self, batch: Any) -> FieldMarks:
        if self._loader.batch_size is None:
            return super().fields(batch)
        return field_marks(columns_of_samples(batch))

    def read(self, epoch: int, start: int = 0, position: Any = None) -> Iterator[Any]:
        loader = self._loader
        self.set_epoch(epoch)
        if not loader.num_workers:  # Else the position is in their copies, and ahead of ours.
            self._follow(loader.dataset, position)
        if self._raw is None or not self.hides_state:
            batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            self._raw = loader_workers.like(loader, loader.dataset, **batching)
        reseed(*self.key, "order", epoch)
        batches = iter(loader_workers.seeded(self._raw, *self.key, epoch))
        return seeding(batches, start, partial(reseed, *self.key, "order", epoch))

    def close(self) -> None:
        self._raw = None


def _without(batch: list[Any], start: int, stop: int) -> list[Any]:
    return batch[:start] + batch[stop:]
