"""One pass over a source after another. A pass is read once, however often a step is redone.

What a fit in the caller's own process leaves for a next one that is given the same objects.

Those objects are no longer as they were built, so a replay from the first epoch would go wrong.
Nothing here is stored, and only the latest fit is remembered.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrainer.data.fingerprint import BatchMarks, FieldMarks
from raytrainer.data.resume.loader_state import END, UNMARKED, LoaderState, SavedAttribute
from raytrainer.data.resume.seek import (
    BatchSeeker,
    EpochOpener,
    EpochRestorer,
    SeekResult,
    warn_of_other_data,
)
from raytrainer.data.resume.source import BatchSource, ResumeOptions
from raytrainer.errors import ConfigError
from raytrainer.introspection.object_graph import GENERATORS
from raytrainer.introspection.object_snapshot import ObjectSnapshot, is_own_state
from raytrainer.introspection.value_state import mark
from raytrainer.utils.seeding import preserved

_SAMPLERS_SEED = re.compile(r"(?i)sampler\..*seed[^.]*$")
_DESCRIBED = 8  # A bookmark knows the fields of so many of a pass's first batches.


class PreviousFitState(NamedTuple):
    roots: Sequence[Any]  # The user's objects.
    built: ObjectSnapshot
    last: ObjectSnapshot
    state: Any  # Where their pass stood.

    def rewind(self, now: ObjectSnapshot) -> None:
        """Undo what the fit did to their attributes, except to those that have been set since."""
        paths = {*self.built.differences(self.last)} - {*self.last.differences(now)}
        self.built.put_back(now, paths)


_latest: list[PreviousFitState] = []


def leave(leftover: PreviousFitState) -> None:
    _latest[:] = [leftover]


def take(roots: Sequence[Any]) -> PreviousFitState | None:
    """Return the latest fit's leftover if it had any of these objects. It is forgotten anyway."""
    latest = _latest.pop() if _latest else None
    return latest if latest and {*map(id, roots)} & {*map(id, latest.roots)} else None


_firsts_read: set[int] = set()  # The first batches' marks of the runs that this process has had.


class _Read(NamedTuple):
    """One step's batches. There are none at the end of the pass."""

    start: int
    batches: list[Any]
    position: Any  # The stream's own, before them.
    error: Exception | None = None


@dataclass
class _Epoch:
    epoch: int
    place: tuple[int, ...]
    size: int  # Batches in a step.
    arrival: SeekResult
    used: int  # Batches that steps have committed.
    read: int
    marks: dict[int, int]
    fields: dict[int, FieldMarks]
    attributes: dict[str, SavedAttribute]  # As a bookmark had them, if the pass began before it.
    pending: deque[_Read] = field(default_factory=deque)
    last: _Read | None = None  # Of those that were used.
    has_ended: bool = False

    @property
    def broken_off(self) -> dict[int, int]:
        return {} if self.has_ended else {self.epoch: self.read}


class EpochReader:
    """It keeps the batches that no step has committed yet: few sources can go back."""

    def __init__(self, source: BatchSource, care: ResumeOptions) -> None:
        self.source, self._care = source, care
        self._built, self._rows = source.imprint(), source.rows()
        self._bookmark = LoaderState()
        self._pass: _Epoch | None = None
        self._opener: EpochOpener | None = None  # Once it has prepared the first pass.
        self._first: BatchMarks | None = None  # See `LoaderState.first`.
        self._unsaved: list[str] = []  # Those of the bookmark that were not replayed.
        self._saved_for: int | None = None  # The epoch of the latest bookmark.
        self._leftover = take(source.roots)
        self._children = set(multiprocessing.active_children())

    def windows(self, epoch: int, start: int, size: int) -> Iterator[list[Any]]:
        """Each step's batches, after the first `start` of the epoch."""
        return self._serve(self._reach(epoch, start, size), start)

    def seek(self, epoch: int, start: int, size: int) -> None:
        """Go to that batch. At an epoch's start it opens no pass, since hooks have yet to run."""
        if start:
            self._reach(epoch, start, size)
        elif self._pass is None and self._opener is None:
            self._take_over(epoch, start, size)
            self._opener = None if self._pass else self._prepared(epoch, after_hooks=False)

    def _reach(self, epoch: int, start: int, size: int) -> _Epoch:
        if self._pass is None and self._opener is None:
            self._take_over(epoch, start, size)
        current, source = self._pass, self.source
        same = current is not None and (current.epoch, current.place) == (epoch, source.place)
        if current is not None and same and current.used <= start:
            while current.used < start:  # This worker is a step behind the others.
                if not current.pending:
                    self._read(current)
                self.advance(min(size, start - current.used))
            return current
        at = LoaderState()
        if current is not None and (epoch, start) == (current.epoch + 1, 0):
            broken_off = self._bookmark.broken_off | current.broken_off
            self._bookmark, opening = (
                replace(self._bookmark, broken_off=broken_off),
                source.imprint(),
            )
            arrival = SeekResult(source.read(epoch), opening)
        elif start:
            restorer = self._restorer(epoch, at := self._applicable(epoch, start))
            arrival = BatchSeeker(restorer, self._built, start).seek(self._may_be_stale(at))
            self._unsaved = [] if restorer.has_replayed else self._unsaved
        else:
            opener = self._opener
            if opener is None or opener.restorer.epoch != epoch:
                opener = self._prepared(epoch, after_hooks=True)
            arrival = opener.open(self._original)
        known = dict(at.marks), dict(at.fields), at.attributes
        self._pass, self._opener = (
            _Epoch(epoch, source.place, size, arrival, start, start, *known),
            None,
        )
        return self._pass

    def advance(self, batches: int) -> None:
        """A step is committed."""
        if (current := self._pass) is not None:
            if current.pending and current.pending[0].batches:
                current.last = current.pending.popleft()
            current.used += batches

    def bookmark(self, epoch: int) -> LoaderState:
        """For going on in `epoch`, after the last step that was committed."""
        current, loaded = self._pass, self._bookmark
        if current is None:
            return loaded
        source, self._saved_for = self.source, epoch
        now, within = source.imprint(), current.epoch == epoch
        opening = current.arrival.opening if within else now
        found = LoaderState(origin=loaded.origin, place=current.place, first=self._first)
        found.broken_off = loaded.broken_off | ({} if within else current.broken_off)
        changed = [*self._built.differences(opening), *opening.differences(now)]
        for path in dict.fromkeys([*loaded.attributes, *changed, *seeds_in(opening)]):
            if path not in self._built.unsaved and path not in opening.unsaved:
                before = loaded.attributes.get(path)
                built = before.built if before else self._built.digests.get(path)
                own = SavedAttribute(built, opening.digests.get(path), None, opening.stored(path))
                kept = current.attributes.get(path, own) if within else own
                saved = None if path in now.unsaved else now.digests.get(path)
                found.attributes[path] = kept._replace(saved=saved)
        found.unsaved = sorted({*self._unsaved, *self._unsaved_changes(opening)})
        if within and current.used:
            self._mark(current, found)
        found.rest, found.rows = self._built.rest([*found.attributes, *found.unsaved]), self._rows
        found.seeded = source.seeded
        return found

    def restore(self, bookmark: LoaderState) -> None:
        """It is used if the pass that is asked for is not the one being read."""
        if bookmark.marks and self.source.seeded and not bookmark.seeded:  # An older release's.
            bookmark = replace(bookmark, marks=dict(UNMARKED))
        self._bookmark = bookmark.upgraded(self._built)
        if self._pass is None:
            self._first, self._unsaved = bookmark.first, self._bookmark.unsaved or []

    def current_fingerprint(self) -> dict[int, BatchMarks]:
        """Return the fingerprint of the first batch of the step in progress, by its number."""
        read = next(iter(self._pass.pending), None) if self._pass else None
        if read is None or not read.batches:
            return {}
        return {read.start: (mark(read.batches[0]), self.source.fields(read.batches[0]))}

    def expect(self, known: dict[int, BatchMarks]) -> None:
        """Take over another worker's place, of which only these batches are known.

        A pass or a bookmark of this place knows more, and is kept.
        """
        place, at = self.source.place, self._bookmark
        if (self._pass or at).place != place:
            self._bookmark = LoaderState(origin=at.origin, place=place)
            for number, (digest, fields) in known.items():
                self._bookmark.marks[number], self._bookmark.fields[number] = digest, fields

    @property
    def has_memory(self) -> bool:
        if (current := self._pass) is None:
            return self._bookmark.has_memory or bool(self._opener and self.source.may_remember)
        changed = self._built.differences(self.source.imprint()) or self._built.iterators
        read = current.last or next(iter(current.pending), None)
        jumps = read is not None and read.position is not None
        return bool(changed or jumps or self._bookmark.has_memory or self.source.may_remember)

    def close(self) -> None:
        current, source = self._pass, self.source
        self._pass, can_pause, is_kept = None, source.can_pause, source.keeps_its_state
        source.close()
        if self._first is not None:
            _firsts_read.add(self._first[0])
        if current is None or not self._care.is_borrowed:
            if self._leftover is not None:
                leave(self._leftover)
            return
        last = source.imprint()
        is_hidden = source.may_remember or bool(self._built.iterators)
        if not (is_hidden or self._unsaved or self._unsaved_changes(last)):
            return
        state: _Epoch | None = current
        if self._saved_for != current.epoch:  # The pass has ended.
            ended = replace(current, arrival=SeekResult(iter(()), last), pending=deque(), last=None)
            state = ended if is_kept else None
        elif not (is_hidden and can_pause) or {*multiprocessing.active_children()} - self._children:
            state = None
        place = source.key, self._saved_for, self._first and self._first[0]
        leave(PreviousFitState(source.roots, self._original, last, (place, state)))

    @property
    def _original(self) -> ObjectSnapshot:
        """The imprint of the objects before the run's first pass, which an earlier fit may have."""
        return self._built if self._leftover is None else self._leftover.built

    def _take_over(self, epoch: int, start: int, size: int) -> None:
        """Go on with the pass of the last fit, if it left these very objects at this place."""
        if (leftover := self._leftover) is None:
            return
        source, (place, state) = self.source, leftover.state
        if self._first is None or place[-1] != self._first[0]:  # It was another run.
            self._leftover = None
        same = all(map(is_, leftover.roots, source.roots)) and self._bookmark.rows == self._rows
        if (
            self._leftover
            and same
            and state
            and place == (source.key, epoch, self._first and self._first[0])
        ):
            within = (state.epoch, state.used, state.size) == (epoch, start, size)
            ended = (state.epoch + 1, 0) == (epoch, start)
            self._pass = state if within or ended else None

    def _prepared(self, epoch: int, after_hooks: bool) -> EpochOpener:
        at = self._applicable(epoch, 0)
        opener = EpochOpener(self._restorer(epoch, at), self._built)
        if not opener.prepare(self._may_be_stale(at), after_hooks):
            opener = EpochOpener(self._restorer(epoch, self._afresh(epoch)), self._built)
        self._unsaved = [] if opener.restorer.has_replayed else self._unsaved
        return opener

    def _restorer(self, epoch: int, at: LoaderState) -> EpochRestorer:
        rewind: Callable[[ObjectSnapshot], None] | None = None
        if self._leftover is not None:
            rewind = self._leftover.rewind
        elif self._pass is not None:
            rewind = self._built.put_back
        return EpochRestorer(self.source, self._care, epoch, at, rewind)

    def _may_be_stale(self, at: LoaderState) -> bool:
        return self.source.may_remember and at.first is not None and at.first[0] in _firsts_read

    def _afresh(self, epoch: int) -> LoaderState:
        self._bookmark, self._first, self._unsaved = LoaderState(origin=epoch), None, []
        self._leftover = None
        return self._bookmark

    def _applicable(self, epoch: int, start: int) -> LoaderState:
        """Return the bookmark, without what belongs to other data."""
        at, name, care = self._bookmark, self.source.name, self._care
        other_rows = at.rows not in (None, self._rows)
        if at.branch and not start:
            rest = self._built.rest([*at.attributes, *(at.unsaved or ())])
            if not other_rows and at.rest in (None, rest):
                return at
            if not other_rows and (at.unsaved or at.behind(self._built.digests)):
                warn_of_other_data(care, name)
            return self._afresh(epoch)
        if other_rows and not care.is_identified():  # That comparison allows for rounding.
            what = f"{name} holds other rows than when it was saved"
            if at.branch and care.exact_streams:
                raise ConfigError(
                    f"Cannot branch within an epoch: {what}. For other data, pass new_data=True."
                )
            care.object(
                f"{what}, so the run would go on with other data",
                "Seed its split.",
            )
        moved = start and at.place not in ((), self.source.place)
        return LoaderState(origin=at.origin) if moved else at

    def _unsaved_changes(self, now: ObjectSnapshot) -> set[str]:
        """Return the paths of what has changed since the data was built, and cannot be stored."""
        built = self._original
        changed = {*built.differences(now)} & (built.unsaved | now.unsaved) | built.iterators
        if not any(map(is_own_state, now.digests)):
            return changed
        # A `state_dict` covers cursors, buffers and open files, but seldom a list that is shuffled.
        lists = (path for path in changed if isinstance(built.value(path), list | np.ndarray))
        return {path for path in lists if not built.is_blank(path)}

    def _mark(self, current: _Epoch, found: LoaderState) -> None:
        """Note the batches around the place, and the stream's own position."""
        source, last = self.source, current.last
        found.fields = {n: each for n, each in current.fields.items() if n < current.used}
        found.indices = source.indices
        if last is None:
            found.marks, found.position = current.marks, self._bookmark.position
            found.fields = current.fields
            return
        found.marks = {0: current.marks[0]} if 0 in current.marks else {}
        found.fields = {n: each for n, each in found.fields.items() if n < _DESCRIBED}
        known = {last.start + len(last.batches) - 1: last.batches[-1]}
        if not current.pending and len(last.batches) == current.size:
            with contextlib.suppress(Exception), preserved(torch.device("cpu")):
                if source.position() is not None:  # Only the next batch can prove it right.
                    self._read(current)
        following = current.pending[0] if current.pending else None
        if following and following.position is not None and following.start == current.used:
            if following.error is None or not self._care.exact_streams:
                found.position = following.position
            if following.batches:
                known[current.used] = following.batches[0]
            elif following.error is None:
                found.marks[current.used] = END
        for number, batch in known.items():
            found.marks[number], found.fields[number] = mark(batch), source.fields(batch)

    def _serve(self, current: _Epoch, start: int) -> Iterator[list[Any]]:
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

    def _read(self, current: _Epoch) -> list[Any] | None:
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
        for number, batch in zip(range(start, _DESCRIBED), kept, strict=False):
            current.fields[number] = self.source.fields(batch)
        if kept and not start:
            current.marks[0] = mark(kept[0])
            if current.epoch == self._bookmark.origin:
                self._first = current.marks[0], current.fields[0]
        current.read, current.has_ended = current.read + len(kept), len(kept) < current.size
        current.pending.append(_Read(start, kept, position))
        return fresh if len(fresh) == 1 == current.size else None


def seeds_in(imprint: ObjectSnapshot) -> list[str]:
    """Return the paths of its generators and its samplers' seeds, which a new process may redraw.

    A stream's seed is not among them, since it may decide the samples as well as their order.
    """
    numeric = (path for path in imprint.digests if path not in imprint.unsaved)
    return [
        path
        for path in numeric
        if isinstance(value := imprint.value(path), GENERATORS)
        or (type(value) is int and _SAMPLERS_SEED.search(path))
    ]


class ValidationReader:
    """For data that is validated on. A pass that is broken off is undone before the next."""

    def __init__(self, source: BatchSource) -> None:
        self.source = source
        self._opening: ObjectSnapshot | None = None

    def windows(self) -> Iterator[list[Any]]:
        """Always as the first epoch, so that one validation can be compared with the next."""
        if self._opening is not None:
            return self._again(self._opening)
        self._opening = self.source.imprint()
        return ([batch] for batch in self.source.read(0))

    def end_pass(self) -> None:
        self._opening = None

    def first_batch(self) -> Any:
        """Return the first batch, or None. The objects' attributes are put back afterwards."""
        opening = self.source.imprint()
        try:
            return self.source.copy(next(self.source.read(0), None))
        finally:
            self.source.close()
            opening.put_back(self.source.imprint())

    def _again(self, opening: ObjectSnapshot) -> Iterator[list[Any]]:
        self.source.close()
        for own in (True, False):  # Its own state may say "at the end", from the pass before.
            opening.put_back(self.source.imprint(), own=own)
            empty = True
            for batch in self.source.read(0):
                empty = False
                yield [batch]
            if not empty:
                return
