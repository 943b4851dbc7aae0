"""Loads each rank's microbatches from a `DataLoader` over an `IterableDataset`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from raytrainer.data import loader_workers
from raytrainer.data.collate import Collator
from raytrainer.data.fingerprint import FieldDigests, columns_of_samples, field_digests
from raytrainer.data.loader import Collate, Microbatch, ResumableLoader, StepBatch, length_of
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.rank_agreement import is_compared
from raytrainer.data.resume.source import (
    BatchSource,
    ResumeOptions,
    StreamSnapshots,
    seed_each_batch,
    with_set_epoch,
)
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.introspection.object_snapshot import ObjectSnapshot
from raytrainer.utils.hashing import fingerprint
from raytrainer.utils.seeding import Key, reseed


class IterableLoader(ResumableLoader):
    """Reads a whole `IterableDataset` on every rank, and collates only this rank's samples."""

    def __init__(
        self,
        name: str,
        key: Key,
        loader: DataLoader[Any],
        options: ResumeOptions | None,
        whole_batches: bool,
    ) -> None:
        super().__init__(_IterableSource(name, key, loader), options)
        self._collate = Collator(loader.collate_fn)
        self._generators = ObjectGenerators([loader.collate_fn], code=True)
        self.batch_size = loader.batch_size
        self.sliceable = loader.batch_size is not None and not whole_batches
        self.num_samples = length_of(loader.dataset)
        # Each loader process ends with a short batch of its own, which `len` does not count.
        self.batches_per_epoch = length_of(loader) if loader.num_workers <= 1 else None

    def open(self, epoch: int, start: int, splitter: BatchSplitter) -> Iterator[StepBatch]:
        is_first = True
        for batches in self._read_steps(epoch, start, splitter):
            lengths = [len(batch) if self.batch_size else 1 for batch in batches]
            compared = (
                batches[0] if is_first or (splitter.world_size > 1 and is_compared(start)) else None
            )
            step_fingerprint = (
                fingerprint([lengths, compared]) if is_first or splitter.world_size > 1 else 0
            )
            microbatches = list(
                self._split(batches, lengths, (*self.key, epoch, start), splitter.for_step(start))
            )
            lengths *= self.sliceable
            yield StepBatch(
                microbatches,
                len(batches),
                fingerprint=step_fingerprint,
                lengths=lengths,
                samples=batches,
            )
            start, is_first = start + len(batches), False

    def reload_samples(self, step_batch: StepBatch, batch: int, start: int, stop: int) -> Collate:
        run_seeded = partial(self._generators.run_seeded, (*self.key, "again"))
        return self._collate.range_collator(step_batch.samples[batch][start:stop], run_seeded)

    def _split(
        self, batches: list[Any], lengths: list[int], key: Key, splitter: BatchSplitter
    ) -> Iterator[Microbatch]:
        """Select this rank's samples from a step's `batches`, and collate them into microbatches.

        Each microbatch is collated with the random generators seeded from `key` and its number.
        """
        unsplit_spans = (
            (number, number, 0, lengths[number])
            for number in splitter.assigned_batches(len(batches))
        )
        for number, index, low, high in (
            splitter.spans(lengths) if self.sliceable else unsplit_spans
        ):
            batch = batches[index]
            if self.batch_size is None:
                collate = partial(self._collate.collate_prebatched, number, batch)
            else:
                load_others = partial(_without, batch, low, high)
                collator = (
                    self._collate.collate_with_origins if splitter.with_origins else self._collate
                )
                collate = partial(collator, number, batch[low:high], high - low, load_others)
            yield self._generators.run_seeded((*key, number), collate).placed_at(index, low)


class _IterableSource(BatchSource):
    """Reads an `IterableDataset` as batches that are lists of uncollated samples."""

    def __init__(self, name: str, key: Key, loader: DataLoader[Any]) -> None:
        super().__init__(name, key)
        self._loader, self.epoch_aware = loader, with_set_epoch(loader.dataset)
        self._snapshots = StreamSnapshots(f"{name}.dataset", loader.dataset, [loader.dataset])
        self.roots = [loader.dataset]
        self._uncollated: DataLoader[Any] | None = None
        # Persistent loader processes would miss `set_epoch`, so they are restarted if there is one.
        self.has_state_in_loader_processes = loader.persistent_workers and not self.epoch_aware

    def snapshot(self) -> ObjectSnapshot:
        return self._snapshots.take()

    @property
    def may_keep_external_state(self) -> bool:
        """Whether reading an epoch may leave state in a closure or a global of this process.

        State in `DataLoader` worker processes ends with those processes, and does not count.
        """
        return super().may_keep_external_state and (
            not self._loader.num_workers or bool(self.epoch_aware)
        )

    def field_digests(self, batch: Any) -> FieldDigests:
        if self._loader.batch_size is None:
            return super().field_digests(batch)
        return field_digests(columns_of_samples(batch))

    def read_all(self, epoch: int, start: int, position: Any) -> Iterator[Any]:
        loader = self._loader
        self.set_epoch(epoch)
        # Loader processes keep the position in their own copies, and read ahead of training.
        if not loader.num_workers:
            self._track_stream(loader.dataset, position)
        if self._uncollated is None or not self.has_state_in_loader_processes:
            batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            self._uncollated = loader_workers.uncollated_loader(loader, loader.dataset, **batching)
        reseed(*self.key, "order", epoch)
        batches = iter(loader_workers.seed_loader(self._uncollated, *self.key, epoch))
        return seed_each_batch(batches, start, partial(reseed, *self.key, "order", epoch))

    def close(self) -> None:
        self._uncollated = None


def _without(batch: list[Any], start: int, stop: int) -> list[Any]:
    """Return the batch without samples `start` to `stop`."""
    return batch[:start] + batch[stop:]
