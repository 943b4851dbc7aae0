"""Brings data back to a batch within a pass, and proves by the batches that it is there.

Each way to put the stored attributes back is tried in turn, until the batches are those that the
bookmark knows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import product
from typing import Any

from raytrainer.data.imprint import ObjectSnapshot, is_own_state
from raytrainer.data.marks import BatchMarks, have_same_samples
from raytrainer.data.restoring import NONE, EpochRestorer, SeekResult, mark_of, peeked
from raytrainer.errors import ConfigError


class BatchSeeker:
    """Finds batch `start` of a pass. `built` is the imprint of the data as this process got it."""

    def __init__(self, restorer: EpochRestorer, built: ObjectSnapshot, start: int) -> None:
        self._restorer, self._start = restorer, start
        self._source, self._care, self._at = restorer.source, restorer.care, restorer.at
        found = restorer.found
        self._is_changed = bool(built.differences(found))
        # Its values may differ from those of the saved run, although its samples do not.
        self._is_steered = self._is_changed or found.sees_training
        self._is_steered |= self._source.outside.sees_training

    def seek(self, may_be_stale: bool) -> SeekResult:
        """`may_be_stale`: this process has read the run's data before, so its globals moved on."""
        restorer, at, care = self._restorer, self._at, self._care
        hidden = self._source.may_remember and not restorer.is_used
        if care.exact_streams and (hidden or at.unsaved):
            restorer.replay(insist=not may_be_stale)
        if not at.marks:
            return self._unproven()
        # What a pass does outside the attributes cannot be undone, so the first try has to count.
        if arrival := self._search(lenient=hidden and not at.branch):
            return arrival
        is_noisy = self._first_mark() != self._first_mark()
        if is_noisy and (arrival := self._search(lenient=True)):
            return arrival
        if care.exact_streams and not restorer.has_replayed:
            restorer.write(None)
            restorer.replay(insist=True)
            if arrival := self._search(lenient=is_noisy):
                return arrival
        if self._is_steered and (arrival := self._search(lenient=True)):
            return arrival
        self._object()
        return self._unproven()

    def _search(self, lenient: bool) -> SeekResult | None:
        """If `lenient`, the same samples with other values will do."""
        name, jumped = self._source.name, None
        if self._at.position is not None:
            with contextlib.suppress(Exception):  # Such as the position of another kind of stream.
                jumped = peeked(self._jump())
        if jumped is not None:
            if self._proves({self._start: self._describe(jumped.first)}, lenient):
                return jumped
            if not self._care.exact_streams:
                self._care.warn(
                    f"The saved position of {name} leads to other samples than came next, so some "
                    "are lost or repeated. Recovery(exact_streams=True) would read it again from "
                    "its start."
                )
                return jumped
        arrival = next(filter(None, self._skips(lenient)), None)
        if arrival and jumped is not None:
            self._care.note(f"The saved position of {name} is lossy, so it was read from its start")
        return arrival

    def _skips(self, lenient: bool) -> Iterator[SeekResult | None]:
        restorer, attributes, tried = self._restorer, self._at.attributes, []
        found = restorer.found.digests
        # Objects that stand as the run left them must go back. Others may be changed on purpose.
        left = not self._is_changed or all(found.get(p) in a[:3] for p, a in attributes.items())
        for force, own in product((left, not left, None), (False, True)):
            try:
                restorer.write(force, own=own)
            except Exception:  # It refuses the state of another kind of stream.
                continue
            written = self._source.imprint()
            if (way := (written.digests, own and any(map(is_own_state, found)))) not in tried:
                tried.append(way)
                if arrival := self._skip(restorer.open(), lenient):
                    # What others have set since the pass began, such as weights, stays set.
                    idle = attributes.keys() - written.differences(now := self._source.imprint())
                    steered = [p for p in idle if found.get(p) == attributes[p].saved]
                    restorer.found.put_back(now, steered, own=False)
                yield arrival

    def _skip(self, arrival: SeekResult, lenient: bool) -> SeekResult | None:
        marks, read = self._at.marks, {}
        for number in range(self._start):
            batch = self._restorer.next(arrival.batches)
            if number in marks or number in self._at.fields:
                read[number] = self._describe(batch)
                if marks.get(number, read[number][0]) != read[number][0]:
                    if not lenient:
                        return None
                elif number == 0:
                    self._is_steered = True  # It begins alike, so it is no other data.
        if self._start in marks:
            arrival = peeked(arrival, self._source)
            read[self._start] = self._describe(arrival.first)
        return arrival if self._proves(read, lenient) else None

    def _proves(self, read: dict[int, BatchMarks], lenient: bool) -> bool:
        at, source = self._at, self._source
        pairs = [(at.fields[n], fields) for n, (_, fields) in read.items() if n in at.fields]
        if all(at.marks.get(number, found) == found for number, (found, _) in read.items()):
            return True
        same_indices = at.indices is not None and at.indices == source.indices
        if lenient and (have_same_samples(pairs) or (same_indices and source.is_noisy())):
            self._care.note(
                f"{source.name} goes on with the samples that were next. Their values differ from "
                "one reading to another, as under unseeded augmentation."
            )
            return True
        return False

    def _describe(self, batch: Any) -> BatchMarks:
        return mark_of(batch), [] if batch is NONE else self._source.fields(batch)

    def _first_mark(self) -> int:
        self._restorer.write(None, own=False)
        return mark_of(self._restorer.next(self._restorer.open().batches))

    def _jump(self) -> SeekResult:
        self._restorer.write(False, own=False)
        opening, position = self._source.imprint(), self._at.position
        batches = self._source.read(self._restorer.epoch, self._start, position)
        return SeekResult(batches, opening, position)

    def _unproven(self) -> SeekResult:
        if self._at.position is not None:
            with contextlib.suppress(Exception):  # It is the position of another kind of stream.
                return self._jump()
        self._restorer.write(None, own=False)
        arrival = self._restorer.open()
        for _ in range(self._start):
            self._restorer.next(arrival.batches)
        return arrival

    def _object(self) -> None:
        what = (
            f"{self._source.name} does not give the batches that it gave before batch "
            f"{self._start + 1:,}, so this epoch may repeat some samples and miss others"
        )
        if self._at.branch and self._care.exact_streams:
            raise ConfigError(
                f"Cannot branch within an epoch: {what}. For other data, pass new_data=True."
            )
        self._care.object(
            what,
            "Build it anew, as it was built then, and seed its order.",
        )
