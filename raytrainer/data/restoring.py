"""Gives data the state with which an epoch began.

A bookmark holds numbers and each `state_dict`. All else is brought about by replaying the earlier
passes.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, NamedTuple

from raytrainer.data.bookmark import END, LoaderState
from raytrainer.data.contents import mark
from raytrainer.data.imprint import ObjectSnapshot, is_own_state
from raytrainer.data.marks import have_same_samples
from raytrainer.data.reachable import GENERATORS
from raytrainer.data.source import BatchSource, ResumeOptions
from raytrainer.errors import ConfigError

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
