"""The data of all of a run's workers, for the one process that stands in for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from raytrainer.data.loader import Collate, StepBatch, StepLoader
from raytrainer.data.microbatch import BatchSplitter, MicrobatchSpan
from raytrainer.data.resume.loader_state import LoaderState
from raytrainer.tracking.events import BatchSplit


class MicrobatchOrigin(NamedTuple):
    rank: int
    indices: Any


class AllRanksLoader(StepLoader):
    """Its pieces have an `MicrobatchOrigin`, and come in the order of their ranks.

    `cutting` says how the run cut the step in progress. `bookmarks` are a checkpoint's, by rank.
    """

    def __init__(
        self,
        first: StepLoader,
        another: Callable[[], StepLoader],
        cutting: Callable[[], BatchSplit],
        bookmarks: dict[int, Any],
    ) -> None:
        self._another, self._cutting, self._bookmarks = another, cutting, bookmarks
        self.first, self._feeds = first, [first]
        super().__init__(first.name, first.key)
        self.batches_per_epoch, self.batch_size, self.num_samples = (
            first.batches_per_epoch,
            first.batch_size,
            first.num_samples,
        )
        self.sliceable = first.sliceable
        self._opened: BatchSplit | None = None

    @property
    def is_stale(self) -> bool:
        """Whether the run has gone over to another cut since the data was opened."""
        return self._opened not in (None, self._cutting())

    def open(self, epoch: int, start: int, cut: BatchSplitter) -> Iterator[StepBatch]:
        self._opened, seats = self._cutting(), self._seats(cut)
        streams = [feed.open(epoch, start, own) for feed, own in seats]
        if isinstance(everyones := seats[0][1], _Everyones):
            return map(everyones.label, streams[0])
        return map(_joined, zip_longest(*streams))

    def seek(self, epoch: int, start: int, cut: BatchSplitter) -> None:
        for feed, own in self._seats(cut):
            feed.seek(epoch, start, own)

    def reload_samples(self, window: StepBatch, batch: int, start: int, stop: int) -> Collate:
        return self._feeds[0].reload_samples(window, batch, start, stop)

    def all_ranks(self, cut: BatchSplitter) -> _Everyones:
        """Return a cut that gives the microbatches of all the ranks that took this step."""
        _, size, most = self._cutting()
        return replace(
            _Everyones(**vars(cut)), world_size=size, micro_batch_size=most, with_indices=True
        )

    def advance(self, batches: int) -> None:
        for feed in self._feeds[: self._opened.workers if self._opened else None]:
            feed.advance(batches)

    def restore_state(self, bookmark: LoaderState) -> None:
        self._feeds[0].restore_state(bookmark)

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _seats(self, cut: BatchSplitter) -> list[tuple[StepLoader, BatchSplitter]]:
        """Data that decides its own split is built once for each worker, as in the run."""
        everyones = self.all_ranks(cut)
        if not self._feeds[0].is_presharded:
            return [(self._feeds[0], everyones)]
        cut, size = BatchSplitter(**vars(everyones)), everyones.world_size
        for rank in range(len(self._feeds), size):
            self._feeds.append(feed := self._another())
            feed.restore_state(
                LoaderState.from_state_dict(self._bookmarks.get(rank, self._bookmarks.get(0, {})))
            )
        return [(self._feeds[rank], replace(cut, rank=rank)) for rank in range(size)]


class _Everyones(BatchSplitter):
    def spans(self, lengths: Sequence[int]) -> list[MicrobatchSpan]:
        return [span for cut in self._each() for span in cut.spans(lengths)]

    def assigned_batches(self, count: int) -> range:
        return range(count)

    def label(self, window: StepBatch) -> StepBatch:
        origins, order = {}, window.indices
        for cut in self._each():
            for number, batch, start, stop in cut.spans(window.lengths):
                origins[number] = MicrobatchOrigin(
                    cut.rank, list(order[batch][start:stop]) if order else None
                )
            for number in () if window.lengths else cut.assigned_batches(window.num_batches):
                origins[number] = MicrobatchOrigin(cut.rank, order[number] if order else None)
        return replace(
            window, microbatches=[p._replace(origin=origins[p.number]) for p in window.microbatches]
        )

    def _each(self) -> list[BatchSplitter]:
        ranks = range(1 if self.unsplit else self.world_size)
        return [replace(BatchSplitter(**vars(self)), rank=rank) for rank in ranks]


def _joined(windows: Sequence[StepBatch | None]) -> StepBatch:
    present = [(rank, window) for rank, window in enumerate(windows) if window is not None]
    pieces = [
        p._replace(origin=MicrobatchOrigin(rank, None))
        for rank, w in present
        for p in w.microbatches
    ]
    return StepBatch(pieces, present[0][1].num_batches, per_rank=True)
