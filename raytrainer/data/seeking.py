"""Brings data back to a bookmark, and proves by the batches themselves that it is there.

No protocol tells how a sampler or a stream remembers. So each way that could be right is tried in
turn, the cheapest first, until the batches are those that the bookmark knows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from itertools import chain, product
from typing import Any, NamedTuple

from raytrainer.data.bookmark import END, Attribute, Bookmark
from raytrainer.data.contents import mark
from raytrainer.data.imprint import Imprint, is_own_state
from raytrainer.data.source import Care, Source
from raytrainer.errors import ConfigError

_NONE = object()


class Arrival(NamedTuple):
    batches: Iterator[Any]  # From the one that was sought.
    opening: Imprint  # Of the pass.
    position: Any = None  # The stream's own at that batch, if the batch has been read already.


class Seeker:
    """`built` is the imprint of the data as this process got it."""

    def __init__(
        self, source: Source, care: Care, built: Imprint, epoch: int, start: int, at: Bookmark
    ) -> None:
        self._source, self._care, self._at = source, care, at
        self._epoch, self._start = epoch, start
        self._found = source.imprint()
        self._steered = self._found.sees_training or bool(built.differences(self._found))
        self._has_own = any(map(is_own_state, self._found.digests))
        self._firsts: list[int] = []  # The first batch's mark in each try.

    def seek(self) -> Arrival:
        if not self._start:
            return self._begin()
        at, care, name = self._at, self._care, self._source.name
        if not at.marks:
            return self._unproven(jump=at.position is not None)
        jumped = None
        if at.position is not None:
            with contextlib.suppress(Exception):  # Such as the position of another kind of stream.
                jumped = _peeked(self._jump())
        if jumped is not None and self._is_next(jumped):
            return jumped
        if jumped is not None and not care.exact_streams:
            care.warn(
                f"The saved position of {name} leads to other samples than came next, so some are "
                "lost or repeated. Recovery(exact_streams=True) would read it again from its start."
            )
            return jumped
        if arrival := next(filter(None, self._skips()), None):
            if jumped is not None:
                care.note(f"The saved position of {name} is lossy, so it was read from its start")
            return arrival
        self._object()
        return self._unproven(jump=jumped is not None)

    def _unproven(self, jump: bool) -> Arrival:
        if jump:
            return self._jump()
        self._prepare(None, own=False)
        arrival = self._open()
        for _ in range(self._start):
            self._next(arrival.batches)
        return arrival

    def _begin(self) -> Arrival:
        """No batch of this pass is known, so the attributes have to tell."""
        found, attributes = self._found.digests, self._at.attributes
        behind = self._at.behind(found)
        moved = (p for p, a in attributes.items() if found.get(p) not in (a.built, a.opening, None))
        if (path := next(moved, None)) and not self._source.epochal:
            self._care.warn(
                f"{path} is neither as it was built nor as the run left it, so {self._source.name} "
                "may go on in another order than in an unbroken run"
            )
        lost = not all(attribute.stored for attribute in behind.values())
        # What was empty may be a cache, and a branch may have other data to fill it with.
        lost |= self._at.branch and any(map(self._found.is_blank, behind))
        if self._source.hides_state or (lost and not self._has_own):
            return self._replay(behind)
        if any(map(is_own_state, behind)):
            with contextlib.suppress(Exception):  # It may not take its state between passes.
                self._prepare(False)
                if (arrival := _peeked(self._open(), self._source)).batches is not _EMPTY:
                    return arrival  # Else its state says "at the end", which must not be heeded.
        self._prepare(False, own=False)
        return self._open()

    def _skips(self) -> Iterator[Arrival | None]:
        tried, found = [], self._found.digests
        # Objects that stand as the run left them must go back. Others may be changed on purpose.
        left = all(found.get(path) in each[:3] for path, each in self._at.attributes.items())
        unread = (p for p, a in self._at.attributes.items() if found.get(p) == a.built != a.saved)
        if any(map(self._found.is_iterator, unread)):  # Any other try would use it up.
            yield self._skip(self._replay())
        for force, own in product((left, not left, None), (False, True)):
            try:
                self._prepare(force, own=own)
            except Exception:  # It refuses the state of another kind of stream.
                continue
            written = self._source.imprint()
            if (way := (written.digests, own and self._has_own)) not in tried:
                tried.append(way)
                if arrival := self._skip(self._open()):
                    self._keep_steering(written)
                yield arrival
        if self._epoch > self._at.origin:
            self._prepare(None)
            yield self._skip(self._replay())

    def _prepare(self, force: bool | None, own: bool = True) -> None:
        """Write the attributes that the pass began with: those still as built, all, or none."""
        self._source.close()
        self._found.put_back(self._source.imprint(), own=own)
        for path in sorted(self._at.attributes, key=is_own_state) if force is not None else ():
            attribute, found = self._at.attributes[path], self._found.digests.get(path)
            wanted = found != attribute.opening and (force or found == attribute.built)
            known = attribute.stored or attribute.opening is None
            if wanted and known and (own or not is_own_state(path)):
                self._found.write(path, attribute.stored)

    def _keep_steering(self, written: Imprint) -> None:
        """What others have set since the pass began, such as a sampler's weights, stays set."""
        now, found = self._source.imprint(), self._found.digests
        idle = self._at.attributes.keys() - written.differences(now)
        paths = [p for p in idle if found.get(p) == self._at.attributes[p].saved]
        self._found.put_back(now, paths, own=False)

    def _open(self) -> Arrival:
        opening = self._source.imprint()
        return Arrival(self._source.read(self._epoch), opening)

    def _jump(self) -> Arrival:
        self._prepare(False, own=False)
        opening, position = self._source.imprint(), self._at.position
        return Arrival(self._source.read(self._epoch, self._start, position), opening, position)

    def _replay(self, behind: Mapping[str, Attribute] = {}) -> Arrival:
        """Those of `behind` that the passes themselves do not bring about were set by others."""
        passes, what = (
            range(self._at.origin, self._epoch),
            f"{self._source.name} remembers its passes",
        )
        if passes and not self._care.exact_streams:
            self._care.warn(f"{what}, and has forgotten them: exact_streams is off")
            return self._open()
        if passes:
            self._care.note(f"{what}, so they are read again, unless exact_streams=False")
        for epoch in passes:
            batches = self._source.read(epoch)
            while self._next(batches) is not _NONE:
                pass
        now = self._source.imprint()
        for path, attribute in behind.items():
            if now.digests.get(path) != attribute.opening and not now.is_iterator(path):
                if attribute.stored and not (self._at.branch and self._found.is_blank(path)):
                    now.write(path, attribute.stored)
                elif now.digests.get(path) == attribute.built:
                    self._care.warn(
                        f"{path} had been changed, but could not be saved, and is now as it was "
                        "built. Keep it in a callback's state_dict."
                    )
        return self._open()

    def _skip(self, arrival: Arrival) -> Arrival | None:
        marks = self._at.marks
        for number in range(self._start):
            batch = self._next(arrival.batches)
            if number in marks:
                self._firsts += [_mark(batch)] * (number == 0)
                if _mark(batch) != marks[number]:
                    return None
        if self._start in marks:
            arrival = _peeked(arrival, self._source)
            return arrival if self._is_next(arrival) else None
        return arrival

    def _is_next(self, arrival: Arrival) -> bool:
        expected = self._at.marks.get(self._start)
        return expected is None or expected == _mark(getattr(arrival.batches, "first", _NONE))

    def _next(self, batches: Iterator[Any]) -> Any:
        with self._care.busy():
            return next(batches, _NONE)

    def _object(self) -> None:
        """Refuse data that is surely other data, and warn of the rest."""
        name, firsts = self._source.name, []
        for _ in range(2):
            self._prepare(None, own=False)
            firsts.append(_mark(self._next(self._source.read(self._epoch))))
        what = f"{name} does not give the batches that it gave before batch {self._start + 1:,}"
        if firsts[0] == firsts[1] and not self._steered:
            if self._at.branch:
                raise ConfigError(
                    f"Cannot branch within an epoch: {what}. For other data, pass new_data=True."
                )
            if self._care.exact_streams and self._at.marks.get(0) not in self._firsts:
                raise ConfigError(
                    f"Cannot resume: {what}. Build it as it was built then. For other data, use "
                    "another name, with resume_from and new_data=True. To go on as it is, pass "
                    "Recovery(exact_streams=False)."
                )
        self._care.warn(f"{what}, so this epoch may repeat some samples and miss others")


class _Peeked(Iterator[Any]):
    def __init__(self, first: Any, rest: Iterator[Any]) -> None:
        self.first, self._all = first, chain([first], rest)

    def __next__(self) -> Any:
        return next(self._all)


_EMPTY: Iterator[Any] = iter(())


def _peeked(arrival: Arrival, source: Source | None = None) -> Arrival:
    """With its first batch read. `source` is asked for the position before that."""
    position = source.position() if source else arrival.position
    first = next(arrival.batches, _NONE)
    batches = _EMPTY if first is _NONE else _Peeked(first, arrival.batches)
    return Arrival(batches, arrival.opening, position)


def _mark(batch: Any) -> int:
    return END if batch is _NONE else mark(batch)
