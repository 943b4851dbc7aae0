"""Data that its user has already split among the workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raytrainer.data.fingerprint import BatchMarks
from raytrainer.data.loader import Microbatch, ObjectCollectives, ResumableLoader, StepBatch
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.resume.source import BatchSource, ResumeOptions, seeding
from raytrainer.introspection.object_snapshot import ObjectSnapshot
from raytrainer.utils import validation
from raytrainer.utils.seeding import Key, reseed


@dataclass(frozen=True)
class Shard:
    rank: int
    world_size: int
    epoch: int  # From 1.


@dataclass(frozen=True)
class Shards:
    """`fn(shard)` returns one worker's batches: any iterable, also an empty or endless one."""

    fn: Callable[[Shard], Iterable[Any]]

    def __post_init__(self) -> None:
        validation.function("Shards.fn", self.fn, "shard")


class ShardsLoader(ResumableLoader):
    own_split = True

    def __init__(self, name: str, key: Key, shards: Shards, care: ResumeOptions | None) -> None:
        super().__init__(_ShardSource(name, key, shards), care)
        # By epoch, rank and worker count. A lost worker's bookmark is gone, so this is what shows
        # that its replacement reads the same order.
        self._fingerprints: dict[tuple[int, int, int], dict[int, BatchMarks]] = {}

    def share_fingerprints(self, epoch: int, group: ObjectCollectives) -> None:
        assert self._passes is not None
        everyones = group.all_gather_object(self._passes.current_fingerprint())
        keys = [(epoch, rank, len(everyones)) for rank in range(len(everyones))]
        self._fingerprints = {
            key: self._fingerprints.get(key, {}) | new
            for key, new in zip(keys, everyones, strict=True)
        }

    def broadcast_fingerprints(self, group: ObjectCollectives) -> None:
        self._fingerprints = group.broadcast_object(self._fingerprints)

    def seek(self, epoch: int, start: int, cut: BatchSplitter) -> None:
        assert self._passes is not None
        self._seat(cut)
        if start and (known := self._fingerprints.get((epoch, cut.rank, cut.size))):
            self._passes.expect(known)
        super().seek(epoch, start, cut)

    def open(self, epoch: int, start: int, cut: BatchSplitter) -> Iterator[StepBatch]:
        first = cut.rank * cut.batches
        for window in self._windows(epoch, start, cut):
            pieces = [
                Microbatch.whole(first + n, batch).within(n) for n, batch in enumerate(window)
            ]
            yield StepBatch(pieces, cut.batches, per_rank=True)


class _ShardSource(BatchSource):
    def __init__(self, name: str, key: Key, shards: Shards) -> None:
        super().__init__(name, key)
        self._fn, self.roots = shards.fn, [shards.fn]

    def imprint(self) -> ObjectSnapshot:
        return ObjectSnapshot({f"{self.name}.fn": self._fn})

    def read(self, epoch: int, start: int = 0, position: Any = None) -> Iterator[Any]:
        rank, size = self.place
        # The same seed on every worker: all may shuffle one list, and each take its part.
        reseed(*self.key, "order", epoch)
        stream: Any = self._fn(Shard(rank, size, epoch + 1))
        if not isinstance(stream, Iterable) and not hasattr(stream, "__getitem__"):
            validation.refuse(f"what {self.name}'s Shards returned", stream, "return its batches")
        self._follow(stream, position)
        return seeding(iter(stream), start, lambda number: reseed(*self.key, epoch, number, rank))
