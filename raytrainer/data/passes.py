"""One pass over a source after another. A pass is read once, however often a step is redone."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import torch

from raytrainer.data.bookmark import END, UNMARKED, Attribute, Bookmark
from raytrainer.data.contents import mark
from raytrainer.data.imprint import Imprint
from raytrainer.data.seeding import preserved
from raytrainer.data.seeking import Arrival, Seeker
from raytrainer.data.source import Care, Source


class _Read(NamedTuple):
    """One step's batches. There are none at the end of the pass."""

    start: int
    batches: list[Any]
    position: Any  # The stream's own, before them.
    error: Exception | None = None


@dataclass
class _Pass:
    epoch: int
    place: tuple[int, ...]
    size: int  # Batches in a step.
    arrival: Arrival
    used: int  # Batches that steps have committed.
    read: int
    marks: dict[int, int]
    attributes: dict[str, Attribute]  # As a bookmark had them, if the pass began before it.
    pending: deque[_Read] = field(default_factory=deque)
    last: _Read | None = None  # Of those that were used.


class Passes:
    """It keeps the batches that no step has committed yet: few sources can go back."""

    def __init__(self, source: Source, care: Care) -> None:
        self.source, self._care = source, care
        self._built, self._rows = source.imprint(), source.rows()
        self._bookmark = Bookmark()
        self._pass: _Pass | None = None

    def windows(self, epoch: int, start: int, size: int) -> Iterator[list[Any]]:
        """Each step's batches, after the first `start` of the epoch."""
        return self._serve(self.seek(epoch, start, size), start)

    def seek(self, epoch: int, start: int, size: int) -> _Pass:
        current, source = self._pass, self.source
        same = current is not None and (current.epoch, current.place) == (epoch, source.place)
        if current is not None and same and current.used <= start:
            while current.used < start:  # This worker is a step behind the others.
                if not current.pending:
                    self._read(current)
                self.advance(min(size, start - current.used))
            return current
        if current is not None and (epoch, start) == (current.epoch + 1, 0):
            opening = source.imprint()
            arrival = Arrival(source.read(epoch), opening)
        else:
            at = self._applicable(epoch, start)
            arrival = Seeker(source, self._care, self._built, epoch, start, at).seek()
        marks, attributes = (dict(at.marks), at.attributes) if start else ({}, {})
        self._pass = _Pass(epoch, source.place, size, arrival, start, start, marks, attributes)
        return self._pass

    def advance(self, batches: int) -> None:
        """A step is committed."""
        if (current := self._pass) is not None:
            if current.pending and current.pending[0].batches:
                current.last = current.pending.popleft()
            current.used += batches

    def bookmark(self, epoch: int) -> Bookmark:
        """For going on in `epoch`, after the last step that was committed."""
        current, loaded = self._pass, self._bookmark
        if current is None:
            return loaded
        now, found = self.source.imprint(), Bookmark(origin=loaded.origin, place=current.place)
        within = current.epoch == epoch
        opening = current.arrival.opening if within else now
        paths = [*loaded.attributes, *self._built.differences(opening), *opening.differences(now)]
        for path in dict.fromkeys(paths):
            before = loaded.attributes.get(path)
            built = before.built if before else self._built.digests.get(path)
            own = Attribute(built, opening.digests.get(path), None, opening.stored(path))
            kept = current.attributes.get(path, own) if within else own
            found.attributes[path] = kept._replace(saved=now.digests.get(path))
        if within and current.used:
            found.marks, found.position = self._marks(current)
        found.rest, found.rows = self._built.rest(found.attributes), self._rows
        found.seeded = self.source.seeded
        return found

    def restore(self, bookmark: Bookmark) -> None:
        """It is used if the pass that is asked for is not the one being read."""
        if bookmark.marks and self.source.seeded and not bookmark.seeded:  # An older release's.
            bookmark = replace(bookmark, marks=dict(UNMARKED))
        self._bookmark = bookmark

    @property
    def has_memory(self) -> bool:
        if (current := self._pass) is None:
            return self._bookmark.has_memory
        changed = self._built.differences(self.source.imprint())
        read = current.last or next(iter(current.pending), None)
        return bool(changed or self._bookmark.attributes or (read and read.position is not None))

    def close(self) -> None:
        self._pass = None
        self.source.close()

    def _applicable(self, epoch: int, start: int) -> Bookmark:
        """The bookmark, without what belongs to other data."""
        at, name, warn = self._bookmark, self.source.name, self._care.warn
        other_rows = at.rows not in (None, self._rows)
        if at.branch and not start:
            if other_rows or at.rest != self._built.rest(at.attributes):
                if not other_rows and at.behind(self._built.digests):
                    warn(
                        f"{name} is built otherwise than in the run it branches from, so it starts "
                        "afresh. If it is meant to, pass new_data=True."
                    )
                self._bookmark = Bookmark(origin=epoch)
            return self._bookmark
        if other_rows:
            warn(
                f"{name} holds other rows than when it was saved, so the run goes on with other "
                "data. Seed its split; or, for new data, use resume_from with new_data=True."
            )
        moved = start and at.place not in ((), self.source.place)
        return Bookmark(origin=at.origin) if moved else at

    def _marks(self, current: _Pass) -> tuple[dict[int, int], Any]:
        marks = {0: current.marks[0]} if 0 in current.marks else {}
        if (last := current.last) is None:
            return current.marks, self._bookmark.position
        marks[last.start + len(last.batches) - 1] = mark(last.batches[-1])
        if not current.pending and len(last.batches) == current.size:
            with contextlib.suppress(Exception), preserved(torch.device("cpu")):
                if self.source.position() is not None:  # Only the next batch can prove it right.
                    self._read(current)
        following = current.pending[0] if current.pending else None
        if following is None or following.position is None or following.start != current.used:
            return marks, None
        if following.error is not None:
            return marks, None if self._care.exact_streams else following.position
        marks[current.used] = mark(following.batches[0]) if following.batches else END
        return marks, following.position

    def _serve(self, current: _Pass, start: int) -> Iterator[list[Any]]:
        copy, pending = self.source.copy, current.pending
        while True:
            if start < current.read:
                fresh, read = None, pending[(start - current.used) // current.size]
            else:
                fresh, read = self._read(current), pending[-1]
            if read.error is not None:
                raise read.error
            if not read.batches:
                return
            yield fresh or [copy(batch) for batch in read.batches]
            start += len(read.batches)

    def _read(self, current: _Pass) -> list[Any] | None:
        """Returns the batches themselves, if a later one cannot have overwritten an earlier."""
        if current.pending and not current.pending[-1].batches:
            return None
        start, arrival, position = current.read, current.arrival, None
        fresh, kept = [], []
        try:
            peeked = current.last is None and not current.pending and arrival.position is not None
            position = arrival.position if peeked else self.source.position() if start else None
            for batch in islice(arrival.batches, current.size):
                fresh.append(batch)
                kept.append(self.source.copy(batch))
        except Exception as error:  # It belongs to the step that asks for these batches.
            current.pending.append(_Read(start, [], position, error))
            return None
        if kept and not start:
            current.marks[0] = mark(kept[0])
        current.read += len(kept)
        current.pending.append(_Read(start, kept, position))
        return fresh if len(fresh) == 1 == current.size else None


class Repeats:
    """For data that is validated on. A pass that is broken off is undone before the next."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._opening: Imprint | None = None

    def windows(self) -> Iterator[list[Any]]:
        """Always as the first epoch, so that one validation can be compared with the next."""
        if self._opening is not None:
            return self._again(self._opening)
        self._opening = self.source.imprint()
        return ([batch] for batch in self.source.read(0))

    def end_pass(self) -> None:
        self._opening = None

    def _again(self, opening: Imprint) -> Iterator[list[Any]]:
        self.source.close()
        for own in (True, False):  # Its own state may say "at the end", from the pass before.
            opening.put_back(self.source.imprint(), own=own)
            empty = True
            for batch in self.source.read(0):
                empty = False
                yield [batch]
            if not empty:
                return
