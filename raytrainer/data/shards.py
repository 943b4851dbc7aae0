"""Data that its user has already split among the workers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from raytrainer import checks
from raytrainer.data.cutting import Cut
from raytrainer.data.feed import Feed, Head, Piece, Window, has_state
from raytrainer.data.nested import count_samples
from raytrainer.data.seeding import reseed

_END = object()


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
        checks.function("Shards.fn", self.fn, "shard")


class ShardsFeed(Feed):
    own_split = True

    def __init__(self, name: str, key: tuple[int | str, ...], shards: Shards) -> None:
        super().__init__(name, key)
        self._shards, self._head = shards, Head()

    def open(self, epoch: int, start: int, cut: Cut, state: Any = None) -> Iterator[Window]:
        first = cut.rank * cut.batches
        for window, after in self._windows(epoch, start, cut, state):
            pieces = [
                Piece(first + n, count_samples(batch), batch) for n, batch in enumerate(window)
            ]
            yield Window(pieces, cut.batches, state=after)

    def end_pass(self) -> None:
        self._head = Head()

    def _windows(
        self, epoch: int, start: int, cut: Cut, state: Any
    ) -> Iterator[tuple[list[Any], Any]]:
        """Each step's batches, and the stream's own position after them."""
        shard = Shard(cut.rank, cut.size, epoch + 1)
        if start == 0 and (head := self._head.recall(shard)):
            yield head
            start, state = len(head[0]), head[1]
            if state is None:
                return
        # The same seed on every worker: all may shuffle one list, and each take its part.
        reseed(*self.key, "order", epoch)
        stream: Any = self._shards.fn(shard)
        if not isinstance(stream, Iterable) and not hasattr(stream, "__getitem__"):
            checks.refuse(f"what {self.name}'s Shards returned", stream, "return its batches")
        stateful = has_state(stream)
        jump = stateful and state is not None
        if jump:
            stream.load_state_dict(copy.deepcopy(state))
        batches = self._read(iter(stream), epoch, start if jump else 0, cut.rank)
        batches = islice(batches, 0 if jump else start, None)
        while window := list(islice(batches, cut.batches)):
            # A short window has run the stream to its end, where many rewind their state.
            usable = stateful and len(window) == cut.batches
            after = copy.deepcopy(stream.state_dict()) if usable else None
            if stateful and start == 0:
                self._head.keep(shard, window, after)
            yield window, after
            start += len(window)

    def _read(self, stream: Iterator[Any], epoch: int, start: int, rank: int) -> Iterator[Any]:
        for number in count(start):
            reseed(*self.key, epoch, number, rank)
            if (batch := next(stream, _END)) is _END:
                return
            yield batch
