"""The data of all of a run's workers, for the one process that stands in for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from raytrainer.data.bookmark import Bookmark
from raytrainer.data.cutting import Cut, Span
from raytrainer.data.feed import Collate, Feed, Window
from raytrainer.record.events import Cutting


class Origin(NamedTuple):
    rank: int
    indices: Any


class Crowd(Feed):
    """Its pieces have an `Origin`, and come in the order of their ranks.

    `cutting` says how the run cut the step in progress. `bookmarks` are a checkpoint's, by rank.
    """

    def __init__(
        self,
        first: Feed,
        another: Callable[[], Feed],
        cutting: Callable[[], Cutting],
        bookmarks: dict[int, Any],
    ) -> None:
        self._another, self._cutting, self._bookmarks = another, cutting, bookmarks
        self.first, self._feeds = first, [first]
        super().__init__(first.name, first.key)
        self.batches, self.batch_size, self.samples = first.batches, first.batch_size, first.samples
        self.sliceable = first.sliceable
        self._opened: Cutting | None = None

    @property
    def is_stale(self) -> bool:
        """Whether the run has gone over to another cut since the data was opened."""
        return self._opened not in (None, self._cutting())

    def open(self, epoch: int, start: int, cut: Cut) -> Iterator[Window]:
        self._opened, seats = self._cutting(), self._seats(cut)
        streams = [feed.open(epoch, start, own) for feed, own in seats]
        if isinstance(everyones := seats[0][1], _Everyones):
            return map(everyones.label, streams[0])
        return map(_joined, zip_longest(*streams))

    def seek(self, epoch: int, start: int, cut: Cut) -> None:
        for feed, own in self._seats(cut):
            feed.seek(epoch, start, own)

    def load(self, window: Window, batch: int, start: int, stop: int) -> Collate:
        return self._feeds[0].load(window, batch, start, stop)

    def all_ranks(self, cut: Cut) -> _Everyones:
        """Return a cut that gives the microbatches of all the ranks that took this step."""
        _, size, most = self._cutting()
        return replace(_Everyones(**vars(cut)), size=size, micro=most, labelled=True)

    def advance(self, batches: int) -> None:
        for feed in self._feeds[: self._opened.workers if self._opened else None]:
            feed.advance(batches)

    def restore(self, bookmark: Bookmark) -> None:
        self._feeds[0].restore(bookmark)

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _seats(self, cut: Cut) -> list[tuple[Feed, Cut]]:
        """Data that decides its own split is built once for each worker, as in the run."""
        everyones = self.all_ranks(cut)
        if not self._feeds[0].own_split:
            return [(self._feeds[0], everyones)]
        cut, size = Cut(**vars(everyones)), everyones.size
        for rank in range(len(self._feeds), size):
            self._feeds.append(feed := self._another())
            feed.restore(Bookmark.of(self._bookmarks.get(rank, self._bookmarks.get(0, {}))))
        return [(self._feeds[rank], replace(cut, rank=rank)) for rank in range(size)]


class _Everyones(Cut):
    def spans(self, lengths: Sequence[int]) -> list[Span]:
        return [span for cut in self._each() for span in cut.spans(lengths)]

    def whole(self, count: int) -> range:
        return range(count)

    def label(self, window: Window) -> Window:
        origins, order = {}, window.indices
        for cut in self._each():
            for number, batch, start, stop in cut.spans(window.lengths):
                origins[number] = Origin(
                    cut.rank, list(order[batch][start:stop]) if order else None
                )
            for number in () if window.lengths else cut.whole(window.batches):
                origins[number] = Origin(cut.rank, order[number] if order else None)
        return replace(window, pieces=[p._replace(origin=origins[p.number]) for p in window.pieces])

    def _each(self) -> list[Cut]:
        ranks = range(1 if self.unsplit else self.size)
        return [replace(Cut(**vars(self)), rank=rank) for rank in ranks]


def _joined(windows: Sequence[Window | None]) -> Window:
    present = [(rank, window) for rank, window in enumerate(windows) if window is not None]
    pieces = [p._replace(origin=Origin(rank, None)) for rank, w in present for p in w.pieces]
    return Window(pieces, present[0][1].batches, per_rank=True)
