"""Reads a source epoch by epoch. Each batch is read once, however often its step is retried."""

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

from raytrainer.data.fingerprint import BatchDigests, FieldDigests
from raytrainer.data.resume.mid_epoch import (
    BatchSeeker,
    EpochOpener,
    EpochRestorer,
    SeekResult,
    warn_of_changed_data,
)
from raytrainer.data.resume.saved_position import END, MATCH_ANY, LoaderState, SavedAttribute
from raytrainer.data.resume.source import BatchSource, ResumeOptions
from raytrainer.errors import ConfigError
from raytrainer.introspection.object_graph import GENERATOR_TYPES
from raytrainer.introspection.object_snapshot import ObjectSnapshot, is_state_dict_path
from raytrainer.introspection.value_state import batch_digest
from raytrainer.utils.seeding import preserve_rng_state

_SAMPLER_SEED_PATH = re.compile(r"(?i)sampler\..*seed[^.]*$")
# A `LoaderState` has the field digests of this many of an epoch's first batches.
_DIGESTED_BATCHES = 8

_previous_fit: list[PreviousFitState] = []  # It has at most one item.
# The first batch's digest of each run that this process has read.
_first_digests_read: set[int] = set()


class EpochReader:
    """Reads training data epoch by epoch, and captures and restores its `LoaderState`.

    It keeps the batches that no step has committed yet, since few sources can go back.
    """

    def __init__(self, source: BatchSource, options: ResumeOptions) -> None:
        self.source, self._options = source, options
        self._built, self._rows_digest = source.snapshot(), source.rows_digest()
        self._state = LoaderState()
        self._current: _Epoch | None = None
        # Set from preparing the first epoch until opening it.
        self._opener: EpochOpener | None = None
        self._first_digests: BatchDigests | None = None  # See `LoaderState.first`.
        self._unsaved: list[str] = []  # The restored state's unsaved paths, unless replayed.
        self._saved_epoch: int | None = None  # The epoch of the latest `capture_state`.
        self._previous_fit = _pop_previous_fit(source.roots)
        self._children = set(multiprocessing.active_children())

    def read_steps(self, epoch: int, start: int, batches_per_step: int) -> Iterator[list[Any]]:
        """Return an iterator over each step's batches, after the epoch's first `start`."""
        return self._yield_steps(self._open_at(epoch, start, batches_per_step), start)

    def seek(self, epoch: int, start: int, batches_per_step: int) -> None:
        """Move to batch `start` of `epoch`.

        At the start of an epoch this only restores the user's data objects, and reads nothing of
        that epoch, since the hooks have yet to run.
        """
        if start:
            self._open_at(epoch, start, batches_per_step)
        elif self._current is None and self._opener is None:
            self._adopt_previous_fit(epoch, start, batches_per_step)
            self._opener = None if self._current else self._prepare_opener(epoch, after_hooks=False)

    def _open_at(self, epoch: int, start: int, batches_per_step: int) -> _Epoch:
        """Return the `_Epoch` positioned at batch `start`, opening or resuming it if need be."""
        if self._current is None and self._opener is None:
            self._adopt_previous_fit(epoch, start, batches_per_step)
        current, source = self._current, self.source
        wanted = epoch, source.rank_and_size
        is_same_epoch = current is not None and (current.epoch, current.rank_and_size) == wanted
        if current is not None and is_same_epoch and current.num_used <= start:
            while current.num_used < start:  # This worker is a step behind the others.
                if not current.pending:
                    self._read_step(current)
                self.advance(min(batches_per_step, start - current.num_used))
            return current
        state = LoaderState()
        if current is not None and (epoch, start) == (current.epoch + 1, 0):
            broken_off = self._state.broken_off | current.broken_off
            start_snapshot = source.snapshot()
            self._state = replace(self._state, broken_off=broken_off)
            result = SeekResult(source.read(epoch), start_snapshot)
        elif start:
            restorer = self._make_restorer(epoch, state := self._applicable_state(epoch, start))
            result = BatchSeeker(restorer, self._built, start).seek(self._may_be_stale(state))
            self._unsaved = [] if restorer.has_replayed else self._unsaved
        else:
            opener = self._opener
            if opener is None or opener.restorer.epoch != epoch:
                opener = self._prepare_opener(epoch, after_hooks=True)
            result = opener.open(self._original)
        self._current = _Epoch(
            epoch,
            source.rank_and_size,
            batches_per_step,
            result,
            num_used=start,
            num_read=start,
            digests=dict(state.marks),
            fields=dict(state.fields),
            attributes=state.attributes,
        )
        self._opener = None
        return self._current

    def advance(self, batches: int) -> None:
        """Record that a step has committed, and has consumed this many batches."""
        if (current := self._current) is not None:
            if current.pending and current.pending[0].batches:
                current.last_used = current.pending.popleft()
            current.num_used += batches

    def capture_state(self, epoch: int) -> LoaderState:
        """Return the state from which to resume in `epoch`, after the last committed step."""
        current, loaded = self._current, self._state
        if current is None:
            return loaded
        source, self._saved_epoch = self.source, epoch
        snapshot, within_epoch = source.snapshot(), current.epoch == epoch
        start_snapshot = current.seek_result.start_snapshot if within_epoch else snapshot
        state = LoaderState(
            origin=loaded.origin, place=current.rank_and_size, first=self._first_digests
        )
        state.broken_off = loaded.broken_off | ({} if within_epoch else current.broken_off)
        changed = [*self._built.differences(start_snapshot), *start_snapshot.differences(snapshot)]
        for path in dict.fromkeys([*loaded.attributes, *changed, *seed_paths(start_snapshot)]):
            if path not in self._built.unsaved and path not in start_snapshot.unsaved:
                restored = loaded.attributes.get(path)
                built = restored.built if restored else self._built.digests.get(path)
                new_attribute = SavedAttribute(
                    built,
                    start_snapshot.digests.get(path),
                    None,
                    start_snapshot.export_attribute(path),
                )
                attribute = (
                    current.attributes.get(path, new_attribute) if within_epoch else new_attribute
                )
                saved = None if path in snapshot.unsaved else snapshot.digests.get(path)
                state.attributes[path] = attribute._replace(saved=saved)
        state.unsaved = sorted({*self._unsaved, *self._unsaved_changes(start_snapshot)})
        if within_epoch and current.num_used:
            self._add_batch_digests(current, state)
        state.rest = self._built.digest_except([*state.attributes, *state.unsaved])
        state.rows = self._rows_digest
        state.seeded = source.seeded
        return state

    def restore_state(self, state: LoaderState) -> None:
        """Keep a saved `LoaderState` for the next seek, which uses it unless its epoch is open."""
        # An earlier release did not seed the data's generators, so its digests cannot match.
        if state.marks and self.source.seeded and not state.seeded:
            state = replace(state, marks=dict(MATCH_ANY))
        self._state = state.upgraded(self._built)
        if self._current is None:
            self._first_digests, self._unsaved = state.first, self._state.unsaved or []

    def current_fingerprint(self) -> dict[int, BatchDigests]:
        """Return the digests of the uncommitted step's first batch, keyed by its batch number."""
        read = next(iter(self._current.pending), None) if self._current else None
        if read is None or not read.batches:
            return {}
        return {
            read.start: (batch_digest(read.batches[0]), self.source.field_digests(read.batches[0]))
        }

    def expect_batches(self, digests: dict[int, BatchDigests]) -> None:
        """Set the batch digests that the next seek must reproduce, when replacing a lost worker.

        An open epoch or a loader state for this rank and world size knows more, and is kept.
        """
        rank_and_size, state, current = self.source.rank_and_size, self._state, self._current
        if (current.rank_and_size if current else state.place) != rank_and_size:
            self._state = LoaderState(origin=state.origin, place=rank_and_size)
            for number, (digest, fields) in digests.items():
                self._state.marks[number], self._state.fields[number] = digest, fields

    @property
    def has_local_state(self) -> bool:
        """Whether a resume needs more than the epoch and batch number, such as a cursor."""
        if (current := self._current) is None:
            return self._state.has_local_state or bool(
                self._opener and self.source.may_keep_external_state
            )
        changed = self._built.differences(self.source.snapshot()) or self._built.iterators
        read = current.last_used or next(iter(current.pending), None)
        has_position = read is not None and read.position is not None
        return bool(
            changed
            or has_position
            or self._state.has_local_state
            or self.source.may_keep_external_state
        )

    def close(self) -> None:
        """Close the source. If the caller owns the data, remember its state for the next `fit`."""
        current, source = self._current, self.source
        can_pause, state_survives = source.can_pause, source.state_survives_close
        self._current = None
        source.close()
        if self._first_digests is not None:
            _first_digests_read.add(self._first_digests[0])
        if current is None or not self._options.is_borrowed:
            if self._previous_fit is not None:
                _store_previous_fit(self._previous_fit)
            return
        final = source.snapshot()
        has_hidden_state = source.may_keep_external_state or bool(self._built.iterators)
        if not (has_hidden_state or self._unsaved or self._unsaved_changes(final)):
            return
        resumable: _Epoch | None = current
        if self._saved_epoch != current.epoch:  # The epoch has ended.
            ended = replace(
                current, seek_result=SeekResult(iter(()), final), pending=deque(), last_used=None
            )
            resumable = ended if state_survives else None
        elif (
            not (has_hidden_state and can_pause)
            or {*multiprocessing.active_children()} - self._children
        ):
            resumable = None
        run_id = source.key, self._saved_epoch, self._first_digests and self._first_digests[0]
        _store_previous_fit(
            PreviousFitState(source.roots, self._original, final, (run_id, resumable))
        )

    @property
    def _original(self) -> ObjectSnapshot:
        """The snapshot of the user's data objects before the run's first epoch.

        An earlier `fit` call in this process may have taken it.
        """
        return self._built if self._previous_fit is None else self._previous_fit.built

    def _adopt_previous_fit(self, epoch: int, start: int, batches_per_step: int) -> None:
        """Reuse the previous `fit` call's open epoch, if it read the same objects up to `start`."""
        if (previous := self._previous_fit) is None:
            return
        source, (run_id, resumable) = self.source, previous.state
        if self._first_digests is None or run_id[-1] != self._first_digests[0]:
            self._previous_fit = None  # That fit belonged to another run.
        same_objects = (
            all(map(is_, previous.roots, source.roots)) and self._state.rows == self._rows_digest
        )
        if (
            self._previous_fit
            and same_objects
            and resumable
            and run_id == (source.key, epoch, self._first_digests and self._first_digests[0])
        ):
            paused_at = resumable.epoch, resumable.num_used, resumable.batches_per_step
            within = paused_at == (epoch, start, batches_per_step)
            ended = (resumable.epoch + 1, 0) == (epoch, start)
            self._current = resumable if within or ended else None

    def _prepare_opener(self, epoch: int, after_hooks: bool) -> EpochOpener:
        """Return an `EpochOpener` that has restored the user's data for the start of `epoch`."""
        state = self._applicable_state(epoch, 0)
        opener = EpochOpener(self._make_restorer(epoch, state), self._built)
        if not opener.prepare(self._may_be_stale(state), after_hooks):
            opener = EpochOpener(self._make_restorer(epoch, self._reset_state(epoch)), self._built)
        self._unsaved = [] if opener.restorer.has_replayed else self._unsaved
        return opener

    def _make_restorer(self, epoch: int, state: LoaderState) -> EpochRestorer:
        """Return an `EpochRestorer` for `state`, able to rewind data that was read before."""
        rewind: Callable[[ObjectSnapshot], None] | None = None
        if self._previous_fit is not None:
            rewind = self._previous_fit.rewind
        elif self._current is not None:
            rewind = self._built.restore
        return EpochRestorer(self.source, self._options, epoch, state, rewind)

    def _may_be_stale(self, state: LoaderState) -> bool:
        """Return whether this process has read the run's data, and may have changed its globals."""
        return (
            self.source.may_keep_external_state
            and state.first is not None
            and state.first[0] in _first_digests_read
        )

    def _reset_state(self, epoch: int) -> LoaderState:
        """Discard the saved state, and return a blank one whose first epoch is `epoch`."""
        self._state, self._first_digests, self._unsaved = LoaderState(origin=epoch), None, []
        self._previous_fit = None
        return self._state

    def _applicable_state(self, epoch: int, start: int) -> LoaderState:
        """Return the saved `LoaderState`, or a blank one if it is for other data or another rank.

        Raise or warn if the dataset's rows have changed.
        """
        state, name, options = self._state, self.source.name, self._options
        other_rows = state.rows not in (None, self._rows_digest)
        if state.branch and not start:
            rest = self._built.digest_except([*state.attributes, *(state.unsaved or ())])
            if not other_rows and state.rest in (None, rest):
                return state
            if not other_rows and (state.unsaved or state.stale_attributes(self._built.digests)):
                warn_of_changed_data(options, name)
            return self._reset_state(epoch)
        if other_rows and not options.is_identified():  # That comparison allows for rounding.
            problem = f"{name} holds other rows than when it was saved"
            if state.branch and options.exact_streams:
                raise ConfigError(
                    f"Cannot branch within an epoch: {problem}. For other data, pass new_data=True."
                )
            options.refuse_or_warn(
                f"{problem}, so the run would go on with other data",
                "Seed its split.",
            )
        other_rank = start and state.place not in ((), self.source.rank_and_size)
        return LoaderState(origin=state.origin) if other_rank else state

    def _unsaved_changes(self, snapshot: ObjectSnapshot) -> set[str]:
        """Return the paths of the data's attributes that have changed, but cannot be stored."""
        built = self._original
        unsaved = built.unsaved | snapshot.unsaved
        changed = {*built.differences(snapshot)} & unsaved | built.iterators
        if not any(map(is_state_dict_path, snapshot.digests)):
            return changed
        # A `state_dict` covers cursors, buffers and open files, but seldom a list that is shuffled.
        lists = (path for path in changed if isinstance(built.value(path), list | np.ndarray))
        return {path for path in lists if not built.is_blank(path)}

    def _add_batch_digests(self, current: _Epoch, state: LoaderState) -> None:
        """Add the stream's position, and the digests of the batches around it, to `state`."""
        source, last = self.source, current.last_used
        state.fields = {n: fields for n, fields in current.fields.items() if n < current.num_used}
        state.indices = source.indices
        if last is None:
            state.marks, state.position = current.digests, self._state.position
            state.fields = current.fields
            return
        state.marks = {0: current.digests[0]} if 0 in current.digests else {}
        state.fields = {n: fields for n, fields in state.fields.items() if n < _DIGESTED_BATCHES}
        batches = {last.start + len(last.batches) - 1: last.batches[-1]}
        if not current.pending and len(last.batches) == current.batches_per_step:
            with contextlib.suppress(Exception), preserve_rng_state(torch.device("cpu")):
                if source.position() is not None:  # Only the next batch can verify that position.
                    self._read_step(current)
        next_read = current.pending[0] if current.pending else None
        if next_read and next_read.position is not None and next_read.start == current.num_used:
            if next_read.error is None or not self._options.exact_streams:
                state.position = next_read.position
            if next_read.batches:
                batches[current.num_used] = next_read.batches[0]
            elif next_read.error is None:
                state.marks[current.num_used] = END
        for number, batch in batches.items():
            state.marks[number] = batch_digest(batch)
            state.fields[number] = source.field_digests(batch)

    def _yield_steps(self, current: _Epoch, start: int) -> Iterator[list[Any]]:
        """Yield each step's batches from `start`, beginning with any uncommitted ones."""
        copy, pending = self.source.copy, current.pending
        while True:
            if start < current.num_read:
                originals, read = (
                    None,
                    pending[(start - current.num_used) // current.batches_per_step],
                )
            else:
                originals, read = self._read_step(current), pending[-1]
            if read.error is not None:
                raise read.error
            if not read.batches:
                return
            yield originals or [copy(batch) for batch in read.batches]
            start += len(read.batches)

    def _read_step(self, current: _Epoch) -> list[Any] | None:
        """Read one step's batches, and queue copies of them or the error in `current.pending`.

        Return the originals if a step has one batch. Otherwise return None, since the source may
        have overwritten an earlier batch with a later one.
        """
        if current.pending and not current.pending[-1].batches:
            return None
        start, result, position = current.num_read, current.seek_result, None
        originals, copies = [], []
        try:
            was_peeked = (
                current.last_used is None and not current.pending and result.position is not None
            )
            position = result.position if was_peeked else self.source.position() if start else None
            for batch in islice(result.batches, current.batches_per_step):
                originals.append(batch)
                copies.append(self.source.copy(batch))
        except Exception as error:  # It is raised in the step that asks for these batches.
            current.pending.append(_StepRead(start, [], position, error))
            return None
        for number, batch in zip(range(start, _DIGESTED_BATCHES), copies, strict=False):
            current.fields[number] = self.source.field_digests(batch)
        if copies and not start:
            current.digests[0] = batch_digest(copies[0])
            if current.epoch == self._state.origin:
                self._first_digests = current.digests[0], current.fields[0]
        current.num_read += len(copies)
        current.has_ended = len(copies) < current.batches_per_step
        current.pending.append(_StepRead(start, copies, position))
        return originals if len(originals) == 1 == current.batches_per_step else None


class ValidationReader:
    """Reads validation data. An interrupted evaluation pass is undone before it is retried."""

    def __init__(self, source: BatchSource) -> None:
        self.source = source
        self._start_snapshot: ObjectSnapshot | None = None

    def read_steps(self) -> Iterator[list[Any]]:
        """Return the batches one per step, always as epoch 0 to keep validations comparable."""
        if self._start_snapshot is not None:
            return self._restart(self._start_snapshot)
        self._start_snapshot = self.source.snapshot()
        return ([batch] for batch in self.source.read(0))

    def end_eval_pass(self) -> None:
        """Record that the evaluation pass is complete, so that the next one is not a retry."""
        self._start_snapshot = None

    def first_batch(self) -> Any:
        """Return the first batch or None, and undo what reading it changed in the user's data."""
        start_snapshot = self.source.snapshot()
        try:
            return self.source.copy(next(self.source.read(0), None))
        finally:
            self.source.close()
            start_snapshot.restore(self.source.snapshot())

    def _restart(self, start_snapshot: ObjectSnapshot) -> Iterator[list[Any]]:
        """Rewind the data to the start of an interrupted evaluation, and yield its batches."""
        self.source.close()
        # Its own `state_dict` may say "at the end", from the pass before.
        for use_state_dict in (True, False):
            start_snapshot.restore(self.source.snapshot(), use_state_dict=use_state_dict)
            is_empty = True
            for batch in self.source.read(0):
                is_empty = False
                yield [batch]
            if not is_empty:
                return


@dataclass
class _Epoch:
    """Tracks how far the epoch in progress has been read and committed."""

    epoch: int
    rank_and_size: tuple[int, ...]
    batches_per_step: int
    seek_result: SeekResult
    num_used: int  # Batches that steps have committed.
    num_read: int  # Batches that have been read.
    digests: dict[int, int]  # The digest of a batch, keyed by its number.
    fields: dict[int, FieldDigests]
    attributes: dict[str, SavedAttribute]  # From the `LoaderState`, if the epoch was resumed.
    pending: deque[_StepRead] = field(default_factory=deque)  # Read, but not committed.
    last_used: _StepRead | None = None  # The latest read that a step has committed.
    has_ended: bool = False

    @property
    def broken_off(self) -> dict[int, int]:
        """`{epoch: batches read}` if this epoch has not reached its end, or else an empty dict."""
        return {} if self.has_ended else {self.epoch: self.num_read}


class _StepRead(NamedTuple):
    """Holds the batches read for one step, or the error. An epoch's end has neither."""

    start: int
    batches: list[Any]
    position: Any  # The stream's `state_dict` before these batches.
    error: Exception | None = None


class PreviousFitState(NamedTuple):
    """Holds the data's state after a `fit` in the caller's process, for a next `fit` on that data.

    Those objects have changed since they were built, so a replay from the first epoch would go
    wrong. Nothing here is stored, and only the latest fit is remembered.
    """

    roots: Sequence[Any]  # The user's objects.
    built: ObjectSnapshot  # Their state before the fit.
    last: ObjectSnapshot  # Their state after the fit.
    state: Any  # Identifies the run and its epoch, and holds the `_Epoch` if it can continue.

    def rewind(self, snapshot: ObjectSnapshot) -> None:
        """Undo the fit's changes to the objects' attributes, except to those set since it ended."""
        paths = {*self.built.differences(self.last)} - {*self.last.differences(snapshot)}
        self.built.restore(snapshot, paths)


def _store_previous_fit(previous: PreviousFitState) -> None:
    """Remember this fit's state for the next fit in this process, replacing any earlier one."""
    _previous_fit[:] = [previous]


def _pop_previous_fit(roots: Sequence[Any]) -> PreviousFitState | None:
    """Forget the previous fit's state, and return it if that fit used any of these objects."""
    latest = _previous_fit.pop() if _previous_fit else None
    return latest if latest and {*map(id, roots)} & {*map(id, latest.roots)} else None


def seed_paths(snapshot: ObjectSnapshot) -> list[str]:
    """Return the paths of a snapshot's random generators and sampler seeds, which are always saved.

    Those may differ from process to process. A stream's seed is not among them, since it may decide
    the samples as well as their order.
    """
    numeric = (path for path in snapshot.digests if path not in snapshot.unsaved)
    return [
        path
        for path in numeric
        if isinstance(value := snapshot.value(path), GENERATOR_TYPES)
        or (type(value) is int and _SAMPLER_SEED_PATH.search(path))
    ]
