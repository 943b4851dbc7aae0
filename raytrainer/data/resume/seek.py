"""Brings data back to a batch within a pass, and proves by the batches that it is there.

Each way to put the stored attributes back is tried in turn, until the batches are those that the
bookmark knows.

Gives data the state with which an epoch began.

A bookmark holds numbers and each `state_dict`. All else is brought about by replaying the earlier
passes.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice, product
from types import SimpleNamespace
from typing import Any, NamedTuple

from raytrainer.data.fingerprint import BatchMarks, have_same_samples
from raytrainer.data.resume.loader_state import END, LoaderState
from raytrainer.data.resume.source import BatchSource, ResumeOptions
from raytrainer.errors import ConfigError
from raytrainer.introspection.object_graph import GENERATORS
from raytrainer.introspection.object_snapshot import ObjectSnapshot, is_own_state
from raytrainer.introspection.value_state import mark

# Such an attribute opens the way to the data, and does not decide its order.
_CREDENTIAL = re.compile(
    r"(?i)(token|secret|password|credentials?|auth\w*|login|key|headers?|cookies?|session|ur[il])$"
)
NONE = object()  # Stands for a batch after the last.


class SeekResult(NamedTuple):
    batches: Iterator[Any]  # From the one that was sought.
    opening: ObjectSnapshot  # Of the pass.
    position: Any = None  # The stream's own at that batch, if the batch has been read already.
    first: Any = NONE  # That batch, if it has been read already.


class EpochRestorer:
    """Gives a source's objects the state with which a bookmark's epoch began.

    `rewind` is given if they have been through passes, and makes their attributes as built.
    """

    def __init__(
        self,
        source: BatchSource,
        care: ResumeOptions,
        epoch: int,
        at: LoaderState,
        rewind: Callable[[ObjectSnapshot], None] | None,
    ) -> None:
        self.source, self.care, self.epoch, self.at, self._rewind = source, care, epoch, at, rewind
        self.is_used, self.has_replayed = rewind is not None, False
        self._is_replayed_state = False
        self.look()

    def write(self, force: bool | None, own: bool = True) -> None:
        """Undo any try. Then write the stored attributes: those still as built, all, or none."""
        if not self._is_replayed_state:  # Loader processes that persist may hold it.
            self.source.close()
        self._is_replayed_state = False
        self.found.put_back(self.source.imprint(), own=own)
        self._generators.put_back(self._named_generators())
        for path in sorted(self.at.attributes, key=is_own_state) if force is not None else ():
            attribute, found = self.at.attributes[path], self.found.digests.get(path)
            wanted = found != attribute.opening and (force or found == attribute.built)
            if wanted and (own or not is_own_state(path)):
                self.found.write(path, attribute.stored)

    def open(self) -> SeekResult:
        opening = self.source.imprint()
        return SeekResult(self.source.read(self.epoch), opening)

    def next(self, batches: Iterator[Any]) -> Any:
        with self.care.busy():
            return next(batches, NONE)

    def begins_alike(self, batch: Any) -> bool:
        """Whether `batch` holds the samples with which the first pass began, as far as is known."""
        if self.at.first is None or self.at.first[0] == mark_of(batch):
            return True
        return batch is not NONE and have_same_samples(
            [(self.at.first[1], self.source.fields(batch))]
        )

    def replay(self, insist: bool) -> bool:
        """Read the earlier passes again. Without `insist`, stop if the first batch differs."""
        self.has_replayed = True
        if self._rewind is not None:
            self._rewind(self.source.imprint())
            self.look()
        for path, attribute in () if self.at.branch else self.at.attributes.items():
            if attribute.built == attribute.opening and not is_own_state(path):  # Its seeds.
                self.found.write(path, attribute.stored)
        for epoch in range(self.at.origin, self.epoch):
            batches = islice(self.source.read(epoch), self.at.broken_off.get(epoch))
            batch = self.next(batches)
            if epoch == self.at.origin:
                if not (insist or self.begins_alike(batch)):
                    return False
                self.care.note(
                    f"{self.source.name} may remember its passes outside its own numbers, so "
                    "they are read again. Recovery(exact_streams=False) skips that."
                )
            while batch is not NONE:
                batch = self.next(batches)
        self.look()
        self._is_replayed_state = True
        return True

    def look(self) -> None:
        """Take the objects as they now are for the state that a try is undone to."""
        self.found, self._generators = self.source.imprint(), self._named_generators()

    def _named_generators(self) -> ObjectSnapshot:
        named = {str(n): each for n, each in enumerate(self.source.outside.generators)}
        return ObjectSnapshot({"generators": SimpleNamespace(**named)})


class EpochOpener:
    """Begins a bookmark's epoch. No batch of it is known, so the attributes have to tell."""

    def __init__(self, restorer: EpochRestorer, built: ObjectSnapshot) -> None:
        self.restorer, self._built = restorer, built
        self._source, self._care, self._at = restorer.source, restorer.care, restorer.at

    def prepare(self, may_be_stale: bool, after_hooks: bool) -> bool:
        """Restore the objects, but for what hooks have set. Return False for a branch's other data.

        `may_be_stale`: this process has read the run's data before, so its globals moved on.
        """
        restorer, source, care, at = self.restorer, self._source, self._care, self._at
        behind = at.behind(restorer.found.digests)
        steered = self._built.differences(restorer.found) if after_hooks else []
        # What was empty may be a cache, and a branch may have other data to fill it with.
        cached = [path for path in behind if at.branch and restorer.found.is_blank(path)]
        is_hidden = source.hides_state or source.may_remember or bool(cached)
        replays = bool(at.unsaved) or (is_hidden and restorer.epoch > at.origin)
        is_comparable = self._is_comparable()
        if replays and not care.exact_streams:
            care.warn(
                f"{source.name} may remember its passes, and has forgotten them: "
                "exact_streams is off"
            )
        elif replays:
            if not restorer.replay(insist=not (at.branch or may_be_stale or is_comparable)):
                if at.branch:
                    return self._start_afresh()
                self._object_to_other_start(is_comparable)
        elif at.branch and behind and not self._is_same_data():
            return self._start_afresh()
        elif is_comparable and not (is_hidden or restorer.found.iterators or self._begins_alike()):
            self._object_to_other_data()
        found, keeps = restorer.found, at.branch or care.accepts_changes
        for path, attribute in at.attributes.items():
            is_right = found.digests.get(path) == attribute.opening
            if is_right or is_own_state(path) or path in cached or path in steered:
                continue
            has_drawn = attribute.built != attribute.opening and not at.branch
            has_drawn &= isinstance(found.value(path), GENERATORS)
            if has_drawn or not keeps or found.digests.get(path) == attribute.built:
                found.write(path, attribute.stored)
            elif attribute.built != attribute.opening and not source.epochal:
                care.warn(
                    f"{path} is built otherwise than in the saved run, and keeps its new value"
                )
        return True

    def open(self, original: ObjectSnapshot) -> SeekResult:
        """Open the pass. `original` is the imprint of the objects before their first pass."""
        restorer, at = self.restorer, self._at
        restorer.look()
        if restorer.has_replayed:
            self._check_unsaved(original)
        elif any(map(is_own_state, behind := at.behind(restorer.found.digests))):
            with contextlib.suppress(Exception):  # It may not take its state between passes.
                for path in filter(is_own_state, behind):
                    restorer.found.write(path, behind[path].stored)
                if (arrival := peeked(restorer.open(), self._source)).first is not NONE:
                    return arrival  # Else its state says "at the end", which must not be heeded.
            restorer.write(None, own=False)
        return restorer.open()

    def _is_same_data(self) -> bool:
        """A path or a name is not compared, so the first batch has to tell."""
        restorer = self.restorer
        if self._at.first is None:
            self._care.warn(
                f"{self._source.name} goes on where that of the run it branches from stood. If it "
                "is other data, pass new_data=True."
            )
        return self._at.first is None or not restorer.found.has_text or self._begins_alike()

    def _start_afresh(self) -> bool:
        name, restorer = self._source.name, self.restorer
        if restorer.found.iterators or self._source.outside.remembers:  # A batch cannot go back.
            raise ConfigError(
                f"Cannot branch: {name} does not begin as in the run it branches from. For other "
                "data, build it anew and pass new_data=True."
            )
        restorer.write(None)
        if self._at.has_memory:
            warn_of_other_data(self._care, name)
        return False

    def _is_comparable(self) -> bool:
        """Return whether the same data would have to begin with the run's first batch."""
        restorer, source, at, care = self.restorer, self._source, self._at, self._care
        found = restorer.found
        if at.first is None or at.branch or at.origin or at.place not in ((), source.place):
            return False
        if restorer.is_used or care.accepts_changes or care.is_recovering():
            return False
        is_steered = found.sees_training or source.outside.sees_training
        as_built = all(found.digests.get(path) == a.built for path, a in at.attributes.items())
        as_built = as_built and not self._built.differences(found)
        return source.has_own_order and care.exact_streams and as_built and not is_steered

    def _first_batch(self) -> Any:
        batch = self._source.copy(self.restorer.next(self._source.read(self._at.origin)))
        self.restorer.write(None)
        return batch

    def _begins_alike(self) -> bool:
        return self.restorer.begins_alike(self._first_batch())

    def _object_to_other_data(self) -> bool:
        """Refuse data whose first batch is not the run's, unless it differs at every reading."""
        if len({mark_of(self._first_batch()) for _ in range(3)}) > 1:
            return False
        self._care.object(
            f"{self._source.name} does not begin with the batch that it began with",
            "Build it as it was built then, and seed its order.",
        )
        return True

    def _object_to_other_start(self, is_comparable: bool) -> None:
        """After a replay has begun with another batch than the run did."""
        self.restorer.write(None)
        what = (
            f"{self._source.name} does not begin as it did in its first epoch, so its order may "
            "not be that of an unbroken run"
        )
        if self._source.outside.remembers:
            fix = "Seed it, and set its closures or globals anew or use a new process."
            self._care.object(what, fix)
        elif not (is_comparable and self._object_to_other_data()):
            self._care.warn(what)  # Its order may just as well be unseeded.

    def _check_unsaved(self, built: ObjectSnapshot) -> None:
        """Object to changes that neither the replay nor the hooks have brought about again."""
        found = self.restorer.found
        for path in self._at.unsaved or ():
            is_lost = found.has_place(path) and found.digests.get(path) == built.digests.get(path)
            if not is_lost or path in found.iterators or _CREDENTIAL.search(path):
                continue
            what = f"{path} had been changed, but could not be saved, and is now as it was built"
            if self._source.decides_order(path):
                self._care.object(what, "Have a callback keep it in its state_dict.")
            elif not built.is_blank(path):  # Else loading has filled it, as it does a cache.
                self._care.warn(f"{what}. Have a callback keep it in its state_dict.")


def warn_of_other_data(care: ResumeOptions, name: str) -> None:
    care.warn(
        f"{name} is built otherwise than in the run it branches from, so it starts afresh. If it "
        "is meant to, pass new_data=True."
    )


def peeked(arrival: SeekResult, source: BatchSource | None = None) -> SeekResult:
    """Return it with its first batch read. `source` is asked for the position before that."""
    position = source.position() if source else arrival.position
    first = next(arrival.batches, NONE)
    batches = iter(()) if first is NONE else chain([first], arrival.batches)
    return SeekResult(batches, arrival.opening, position, first)


def mark_of(batch: Any) -> int:
    return END if batch is NONE else mark(batch)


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
