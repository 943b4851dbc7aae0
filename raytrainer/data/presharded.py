"""Loads data that the user has already split among the workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raytrainer.data.fingerprint import BatchDigests
from raytrainer.data.loader import Microbatch, ObjectCollectives, ResumableLoader, StepBatch
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.resume.source import BatchSource, ResumeOptions, seed_each_batch
from raytrainer.introspection.object_snapshot import ObjectSnapshot
from raytrainer.utils import validation
from raytrainer.utils.seeding import Key, reseed


@dataclass(frozen=True)
class Shard:
    """Tells the function that you pass to `Shards` which worker's data to return, for which epoch.

    Attributes:
        rank: The worker's rank, from 0.
        world_size: The number of workers.
        epoch: The epoch that is about to be read, from 1.
    """

    rank: int
    world_size: int
    epoch: int


@dataclass(frozen=True)
class Shards:
    """Wraps data that you split among the workers yourself.

    The data depends on the number of workers, so that number stays fixed while training.

    Args:
        fn: Called on each worker for each epoch, with a `Shard`. It returns that worker's batches
            as any iterable, which may be empty or endless.
    """

    fn: Callable[[Shard], Iterable[Any]]

    def __post_init__(self) -> None:
        validation.check_callable("Shards.fn", self.fn, "shard")


class ShardsLoader(ResumableLoader):
    """Reads this rank's batches from a `Shards` function, and uses each as one microbatch."""

    is_presharded = True

    def __init__(self, name: str, key: Key, shards: Shards, options: ResumeOptions | None) -> None:
        super().__init__(_ShardSource(name, key, shards), options)
        # Keyed by epoch, rank and world size. A lost worker's loader state is gone, so these
        # digests are what shows that its replacement reads the same order.
        self._fingerprints: dict[tuple[int, int, int], dict[int, BatchDigests]] = {}

    def all_gather_fingerprints(self, epoch: int, group: ObjectCollectives) -> None:
        assert self._epoch_reader is not None
        per_rank = group.all_gather_object(self._epoch_reader.current_fingerprint())
        keys = [(epoch, rank, len(per_rank)) for rank in range(len(per_rank))]
        self._fingerprints = {
            key: self._fingerprints.get(key, {}) | digests
            for key, digests in zip(keys, per_rank, strict=True)
        }

    def broadcast_fingerprints(self, group: ObjectCollectives) -> None:
        self._fingerprints = group.broadcast_object(self._fingerprints)

    def seek(self, epoch: int, start: int, splitter: BatchSplitter) -> None:
        assert self._epoch_reader is not None
        self._set_rank(splitter)
        if start and (
            digests := self._fingerprints.get((epoch, splitter.rank, splitter.world_size))
        ):
            self._epoch_reader.expect_batches(digests)
        super().seek(epoch, start, splitter)

    def open(self, epoch: int, start: int, splitter: BatchSplitter) -> Iterator[StepBatch]:
        first_number = splitter.rank * splitter.batches_per_step
        for batches in self._read_steps(epoch, start, splitter):
            microbatches = [
                Microbatch.from_batch(first_number + n, batch).placed_at(n)
                for n, batch in enumerate(batches)
            ]
            yield StepBatch(microbatches, splitter.batches_per_step, per_rank=True)


class _ShardSource(BatchSource):
    """Calls the user's `Shards` function for each epoch, and seeds the reading of each batch."""

    def __init__(self, name: str, key: Key, shards: Shards) -> None:
        super().__init__(name, key)
        self._fn, self.roots = shards.fn, [shards.fn]

    def snapshot(self) -> ObjectSnapshot:
        return ObjectSnapshot({f"{self.name}.fn": self._fn})

    def read_all(self, epoch: int, start: int, position: Any) -> Iterator[Any]:
        rank, size = self.rank_and_size
        # Every worker has the same seed, so all may shuffle one list, and each take its part.
        reseed(*self.key, "order", epoch)
        stream: Any = self._fn(Shard(rank, size, epoch + 1))
        if not isinstance(stream, Iterable) and not hasattr(stream, "__getitem__"):
            validation.refuse(f"what {self.name}'s Shards returned", stream, "return its batches")
        self._track_stream(stream, position)
        return seed_each_batch(
            iter(stream), start, lambda number: reseed(*self.key, epoch, number, rank)
        )
