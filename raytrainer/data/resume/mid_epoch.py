"""Brings the training data back to a checkpoint's batch or epoch start, and verifies the result.

The checkpoint's `LoaderState` holds the data's numeric attributes and each `state_dict`. All other
state is reproduced by replaying, that is rereading, the earlier epochs. Within an epoch, each way
to write the stored attributes back is tried in turn, until the batches match the saved digests.

"The objects" are the user's sampler, dataset or stream. An attribute is "as built" if it has the
value that it had when this process received the objects. A branch is a new run that starts from
another run's checkpoint. `use_state_dict` says whether to load the objects' own `state_dict` too.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice, product
from types import SimpleNamespace
from typing import Any, NamedTuple

from raytrainer.data.fingerprint import BatchDigests, have_same_samples
from raytrainer.data.resume.saved_position import END, LoaderState
from raytrainer.data.resume.source import BatchSource, ResumeOptions
from raytrainer.errors import ConfigError
from raytrainer.introspection.object_snapshot import ObjectSnapshot, is_state_dict_path
from raytrainer.introspection.value_state import batch_digest
from raytrainer.utils.seeding import GENERATOR_TYPES

# An attribute with such a name gives access to the data, and does not decide its order.
_CREDENTIAL = re.compile(
    r"(?i)(token|secret|password|credentials?|auth\w*|login|key|headers?|cookies?|session|ur[il])$"
)
_NO_BATCH = object()  # Stands for the batch after the last one.


class SeekResult(NamedTuple):
    """Holds an iterator over an epoch's remaining batches, after seeking to a saved batch.

    It also holds a snapshot of the user's sampler or stream from the start of that epoch.
    """

    batches: Iterator[Any]  # It starts at the batch that was sought.
    start_snapshot: ObjectSnapshot  # The user's objects when the epoch began.
    position: Any = None  # The stream's `state_dict` before that batch, if it was read already.
    first_batch: Any = _NO_BATCH  # That batch, if it was read already.


class EpochRestorer:
    """Restores the user's sampler or stream to the state with which a saved epoch began.

    `rewind` is given if this process has already read from that sampler or stream. It resets their
    attributes to the values that they were built with.
    """

    def __init__(
        self,
        source: BatchSource,
        options: ResumeOptions,
        epoch: int,
        state: LoaderState,
        rewind: Callable[[ObjectSnapshot], None] | None,
    ) -> None:
        self.source, self.options, self.epoch, self.state = source, options, epoch, state
        self._rewind = rewind
        self.is_used = rewind is not None  # The objects have been read in this process.
        self.has_replayed = False
        self._is_replayed_state = False  # Nothing has been written since the replay.
        self.take_baseline()

    def write_attributes(self, force: bool | None, use_state_dict: bool = True) -> None:
        """Reset the user's sampler or stream, then set the attributes that the checkpoint saved.

        The reset goes back to the snapshot from `take_baseline`. If `force` is True, all saved
        attributes are then set. If it is False, only the attributes that still have their initial
        value are set. If it is None, no attribute is set.
        """
        if not self._is_replayed_state:  # Persistent loader processes may hold the replayed state.
            self.source.close()
        self._is_replayed_state = False
        self.baseline.restore(self.source.snapshot(), use_state_dict=use_state_dict)
        self._generators.restore(self._named_generators())
        if force is None:
            return
        for path in sorted(self.state.attributes, key=is_state_dict_path):
            attribute, digest = self.state.attributes[path], self.baseline.digests.get(path)
            needs_write = digest != attribute.opening and (force or digest == attribute.built)
            if needs_write and (use_state_dict or not is_state_dict_path(path)):
                self.baseline.load_attribute(path, attribute.stored)

    def open_epoch(self) -> SeekResult:
        """Snapshot the sampler, dataset or stream, and start reading the epoch from its start."""
        start_snapshot = self.source.snapshot()
        return SeekResult(self.source.read(self.epoch), start_snapshot)

    def next_batch(self, batches: Iterator[Any]) -> Any:
        """Return the next batch or `_NO_BATCH`, and signal that the worker is busy, not hung."""
        with self.options.busy():
            return next(batches, _NO_BATCH)

    def matches_first_batch(self, batch: Any) -> bool:
        """Return whether `batch` has the same samples as the checkpointed run's very first batch.

        Return True if the checkpoint's `LoaderState` has no digest of that first batch.
        """
        if self.state.first is None or self.state.first[0] == _digest_or_end(batch):
            return True
        return batch is not _NO_BATCH and have_same_samples(
            [(self.state.first[1], self.source.field_digests(batch))]
        )

    def replay(self, force: bool) -> bool:
        """Read the earlier epochs again, to reproduce sampler or stream state that was not saved.

        Return True when done. Unless `force` is set, stop early and return False if the very first
        batch differs from that of the checkpointed run.
        """
        self.has_replayed = True
        if self._rewind is not None:
            self._rewind(self.source.snapshot())
            self.take_baseline()
        for path, attribute in () if self.state.branch else self.state.attributes.items():
            # An attribute that was saved although it never changed is a seed.
            if attribute.built == attribute.opening and not is_state_dict_path(path):
                self.baseline.load_attribute(path, attribute.stored)
        for epoch in range(self.state.origin, self.epoch):
            batches = islice(self.source.read(epoch), self.state.broken_off.get(epoch))
            batch = self.next_batch(batches)
            if epoch == self.state.origin:
                if not (force or self.matches_first_batch(batch)):
                    return False
                self.options.note(
                    f"{self.source.name} may keep state between epochs that cannot be saved, so "
                    "the earlier epochs are read again. Recovery(exact_streams=False) skips that."
                )
            while batch is not _NO_BATCH:
                batch = self.next_batch(batches)
        self.take_baseline()
        self._is_replayed_state = True
        return True

    def take_baseline(self) -> None:
        """Snapshot the user's sampler, dataset or stream, so that trial reads can be undone.

        `write_attributes` later resets them to this snapshot.
        """
        self.baseline, self._generators = self.source.snapshot(), self._named_generators()

    def _named_generators(self) -> ObjectSnapshot:
        """Snapshot the random generators in the closures and globals of the user's loading code."""
        named = {
            str(n): generator for n, generator in enumerate(self.source.external_state.generators)
        }
        return ObjectSnapshot({"generators": SimpleNamespace(**named)})


class EpochOpener:
    """Resumes the training data from a checkpoint that was saved between two epochs.

    The checkpoint has no digests of the coming epoch's batches. So the data is verified by its
    saved attributes, and by the digest of the run's very first batch.
    """

    def __init__(self, restorer: EpochRestorer, built: ObjectSnapshot) -> None:
        self.restorer, self._built = restorer, built
        self._source, self._options, self._state = restorer.source, restorer.options, restorer.state

    def prepare(self, may_be_stale: bool, after_hooks: bool) -> bool:
        """Restore the user's sampler or stream to its saved state at the start of the epoch.

        Return False if this is a new run from another run's checkpoint and its data differs, and
        True otherwise. `may_be_stale` means that this process has read the run's data before, so
        the globals of the user's loading code may have advanced. `after_hooks` means that the
        callbacks that precede the epoch have run. Attributes that they have set are kept.
        """
        restorer, source, options, state = self.restorer, self._source, self._options, self._state
        stale = state.stale_attributes(restorer.baseline.digests)
        set_by_hooks = self._built.differences(restorer.baseline) if after_hooks else []
        # An attribute that began empty may be a cache, which a branch may fill with other data.
        cached = [path for path in stale if state.branch and restorer.baseline.is_blank(path)]
        has_hidden_state = (
            source.has_state_in_loader_processes or source.may_keep_external_state or bool(cached)
        )
        replays = bool(state.unsaved) or (has_hidden_state and restorer.epoch > state.origin)
        is_comparable = self._is_comparable()
        if replays and not options.exact_streams:
            options.warn(
                f"{source.name} may depend on its earlier epochs, and has forgotten them: "
                "exact_streams is off"
            )
        elif replays:
            if not restorer.replay(force=not (state.branch or may_be_stale or is_comparable)):
                if state.branch:
                    return self._start_afresh()
                self._report_other_start(is_comparable)
        elif state.branch and stale and not self._is_same_data():
            return self._start_afresh()
        elif is_comparable and not (
            has_hidden_state or restorer.baseline.iterators or self._starts_as_saved()
        ):
            self._report_other_data()
        baseline, keeps_new_values = restorer.baseline, state.branch or options.accepts_changes
        for path, attribute in state.attributes.items():
            is_restored = baseline.digests.get(path) == attribute.opening
            if is_restored or is_state_dict_path(path) or path in cached or path in set_by_hooks:
                continue
            has_drawn = attribute.built != attribute.opening and not state.branch
            has_drawn &= isinstance(baseline.value(path), GENERATOR_TYPES)
            if has_drawn or not keeps_new_values or baseline.digests.get(path) == attribute.built:
                baseline.load_attribute(path, attribute.stored)
            elif attribute.built != attribute.opening and not source.epoch_aware:
                options.warn(
                    f"{path} is built differently than in the saved run, and keeps its new value"
                )
        return True

    def open(self, original: ObjectSnapshot) -> SeekResult:
        """Start reading the resumed epoch, and return a `SeekResult` that holds its batches.

        Any saved `state_dict` of the user's sampler or stream is loaded first, unless rereading the
        earlier epochs has reproduced it. `original` is a snapshot of the sampler or stream from
        before the first epoch, used to detect state that was lost.
        """
        restorer, state = self.restorer, self._state
        restorer.take_baseline()
        if restorer.has_replayed:
            self._check_unsaved(original)
        elif any(
            map(is_state_dict_path, stale := state.stale_attributes(restorer.baseline.digests))
        ):
            with contextlib.suppress(Exception):  # An object may reject its state between epochs.
                for path in filter(is_state_dict_path, stale):
                    restorer.baseline.load_attribute(path, stale[path].stored)
                result = _peek(restorer.open_epoch(), self._source)
                if result.first_batch is not _NO_BATCH:
                    return result
            # The `state_dict` was rejected or says "at the end", so the epoch starts without it.
            restorer.write_attributes(None, use_state_dict=False)
        return restorer.open_epoch()

    def _is_same_data(self) -> bool:
        """Return whether a run started from another run's checkpoint has that run's data.

        Text attributes such as file paths are not in the checkpoint, so the first batches are
        compared.
        """
        restorer = self.restorer
        if self._state.first is None:
            self._options.warn(
                f"{self._source.name} continues at the data position of the run it branches from. "
                "If it is other data, pass new_data=True."
            )
        return (
            self._state.first is None or not restorer.baseline.has_text or self._starts_as_saved()
        )

    def _start_afresh(self) -> bool:
        """Reset the user's sampler or stream, because the checkpoint was saved for different data.

        This happens when a new run starts from another run's checkpoint. Always return False,
        meaning that the saved data position is not used. Raises `ConfigError` if comparing the data
        with the checkpoint has consumed a batch that cannot be read again.
        """
        name, restorer = self._source.name, self.restorer
        # A batch that was read cannot be put back.
        if restorer.baseline.iterators or self._source.external_state.keeps_state:
            raise ConfigError(
                f"Cannot branch: {name} does not begin as in the run it branches from. For other "
                "data, build it anew and pass new_data=True."
            )
        restorer.write_attributes(None)
        if self._state.has_local_state:
            warn_of_changed_data(self._options, name)
        return False

    def _is_comparable(self) -> bool:
        """Return whether a changed first batch would prove that the data changed since the save.

        That requires, among other things, the same rank, a sampler or stream whose attributes are
        unchanged, and data that does not depend on the model.
        """
        restorer, source, state, options = self.restorer, self._source, self._state, self._options
        baseline = restorer.baseline
        if (
            state.first is None
            or state.branch
            or state.origin
            or state.place not in ((), source.rank_and_size)
        ):
            return False
        if restorer.is_used or options.accepts_changes or options.is_recovering():
            return False
        sees_training = baseline.references_training or source.external_state.references_training
        as_built = all(
            baseline.digests.get(path) == attribute.built
            for path, attribute in state.attributes.items()
        )
        as_built = as_built and not self._built.differences(baseline)
        return source.has_own_order and options.exact_streams and as_built and not sees_training

    def _read_first_batch(self) -> Any:
        """Return the first epoch's first batch, and then reset the sampler, dataset or stream."""
        batch = self._source.copy(self.restorer.next_batch(self._source.read(self._state.origin)))
        self.restorer.write_attributes(None)
        return batch

    def _starts_as_saved(self) -> bool:
        """Return whether the data still begins with the samples that the checkpointed run saw.

        This rereads the first batch of the first epoch, and compares it with the checkpoint's
        digests.
        """
        return self.restorer.matches_first_batch(self._read_first_batch())

    def _report_other_data(self) -> bool:
        """Raise or warn that the data now starts with a different batch than the checkpoint says.

        Return True after a warning. Report nothing and return False if the first batch differs each
        time it is read, since a mismatch then proves nothing.
        """
        if len({_digest_or_end(self._read_first_batch()) for _ in range(3)}) > 1:
            return False
        self._options.refuse_or_warn(
            f"{self._source.name} does not begin with the batch that it began with",
            "Build it as it was built then, and seed its order.",
        )
        return True

    def _report_other_start(self, is_comparable: bool) -> None:
        """Raise or warn that the data no longer begins with the batch that the checkpoint records.

        That batch is the first of the first epoch. `is_comparable` means that such a difference
        proves that the data has changed since the checkpoint, and is not just in an unseeded order.
        """
        self.restorer.write_attributes(None)
        problem = (
            f"{self._source.name} does not begin as it did in its first epoch, so its order may "
            "not be that of an unbroken run"
        )
        if self._source.external_state.keeps_state:
            fix = "Seed it, and set its closures or globals anew or use a new process."
            self._options.refuse_or_warn(problem, fix)
        elif not (is_comparable and self._report_other_data()):
            self._options.warn(problem)  # Its order may simply be unseeded.

    def _check_unsaved(self, built: ObjectSnapshot) -> None:
        """Raise or warn if resuming has lost a change to an attribute of the sampler or stream.

        This concerns attributes that had changed, but that the checkpoint could not store. The
        change is lost if the attribute still has its initial value, from `built`: neither rereading
        the earlier epochs nor the callbacks reproduced it.
        """
        baseline = self.restorer.baseline
        for path in self._state.unsaved or ():
            is_as_built = baseline.digests.get(path) == built.digests.get(path)
            is_lost = baseline.has_owner(path) and is_as_built
            if not is_lost or path in baseline.iterators or _CREDENTIAL.search(path):
                continue
            problem = f"{path} had been changed, but could not be saved, and is now as it was built"
            if self._source.decides_order(path):
                self._options.refuse_or_warn(problem, "Have a callback keep it in its state_dict.")
            elif not built.is_blank(path):  # An attribute that began empty is likely a cache.
                self._options.warn(f"{problem}. Have a callback keep it in its state_dict.")


class BatchSeeker:
    """Resumes data at batch `start` of an epoch, and verifies it by the saved batch digests.

    `built` is a snapshot of the sampler, dataset or stream as this process received it.
    """

    def __init__(self, restorer: EpochRestorer, built: ObjectSnapshot, start: int) -> None:
        self._restorer, self._start = restorer, start
        self._source, self._options, self._state = restorer.source, restorer.options, restorer.state
        baseline = restorer.baseline
        self._is_changed = bool(built.differences(baseline))
        # A batch may have the same samples as in the saved run, but with different values.
        self._values_may_differ = self._is_changed or baseline.references_training
        self._values_may_differ |= self._source.external_state.references_training

    def seek(self, may_be_stale: bool) -> SeekResult:
        """Move the data to batch `start` of the resumed epoch, and return the remaining batches.

        Raise or warn if the data does not reproduce the batch digests in the checkpoint.
        `may_be_stale` means that this process has read the run's data before, so the globals of the
        user's data code may have advanced.
        """
        restorer, state, options = self._restorer, self._state, self._options
        has_hidden_state = self._source.may_keep_external_state and not restorer.is_used
        if options.exact_streams and (has_hidden_state or state.unsaved):
            restorer.replay(force=not may_be_stale)
        if not state.marks:
            return self._seek_unverified()
        # Changes outside the attributes cannot be undone, so the first attempt has to count.
        if result := self._search(lenient=has_hidden_state and not state.branch):
            return result
        is_noisy = self._first_digest() != self._first_digest()
        if is_noisy and (result := self._search(lenient=True)):
            return result
        if options.exact_streams and not restorer.has_replayed:
            restorer.write_attributes(None)
            restorer.replay(force=True)
            if result := self._search(lenient=is_noisy):
                return result
        if self._values_may_differ and (result := self._search(lenient=True)):
            return result
        self._report_mismatch()
        return self._seek_unverified()

    def _search(self, lenient: bool) -> SeekResult | None:
        """Reach batch `start` by loading the stream's `state_dict`, or else by skipping batches.

        Return None if neither way reproduces the batch digests in the checkpoint. With `lenient`, a
        batch also matches if it has the same samples under a different augmentation.
        """
        name, jump_result = self._source.name, None
        if self._state.position is not None:
            # The position may be that of another kind of stream.
            with contextlib.suppress(Exception):
                jump_result = _peek(self._jump())
        if jump_result is not None:
            if self._matches_saved({self._start: self._digests(jump_result.first_batch)}, lenient):
                return jump_result
            if not self._options.exact_streams:
                self._options.warn(
                    f"The saved position of {name} leads to other samples than came next, so some "
                    "are lost or repeated. Recovery(exact_streams=True) would read it again from "
                    "its start."
                )
                return jump_result
        result = next(filter(None, self._skip_attempts(lenient)), None)
        if result and jump_result is not None:
            self._options.note(
                f"The saved position of {name} is lossy, so it was read from its start"
            )
        return result

    def _skip_attempts(self, lenient: bool) -> Iterator[SeekResult | None]:
        """Try each way to restore the sampler's or stream's attributes, then skip to batch `start`.

        Yield one item per attempt: a `SeekResult` with the remaining batches if the attempt
        reproduces the batch digests in the checkpoint, or else None.
        """
        restorer, attributes, tried = self._restorer, self._state.attributes, []
        digests = restorer.baseline.digests
        # Objects that are as the run left them must be reset. Other changes may be intended.
        force_first = not self._is_changed or all(
            digests.get(path) in attribute[:3] for path, attribute in attributes.items()
        )
        for force, use_state_dict in product((force_first, not force_first, None), (False, True)):
            try:
                restorer.write_attributes(force, use_state_dict=use_state_dict)
            except Exception:  # An object rejects the state of another kind of stream.
                continue
            written = self._source.snapshot()
            attempt = written.digests, use_state_dict and any(map(is_state_dict_path, digests))
            if attempt not in tried:
                tried.append(attempt)
                if result := self._skip_to_start(restorer.open_epoch(), lenient):
                    # What other code has set since the epoch began, such as weights, stays set.
                    current = self._source.snapshot()
                    unchanged = attributes.keys() - written.differences(current)
                    set_by_others = [
                        path for path in unchanged if digests.get(path) == attributes[path].saved
                    ]
                    restorer.baseline.restore(current, set_by_others, use_state_dict=False)
                yield result

    def _skip_to_start(self, result: SeekResult, lenient: bool) -> SeekResult | None:
        """Advance `result.batches` to batch `start`, checking against the checkpoint's digests.

        Return the advanced `result`, or None if the batches do not match. With `lenient`, a batch
        also matches if it has the same samples under a different augmentation.
        """
        saved_digests, read_digests = self._state.marks, {}
        for number in range(self._start):
            batch = self._restorer.next_batch(result.batches)
            if number in saved_digests or number in self._state.fields:
                read_digests[number] = self._digests(batch)
                if saved_digests.get(number, read_digests[number][0]) != read_digests[number][0]:
                    if not lenient:
                        return None
                elif number == 0:
                    # It begins with the same batch, so it is the same data.
                    self._values_may_differ = True
        if self._start in saved_digests:
            result = _peek(result, self._source)
            read_digests[self._start] = self._digests(result.first_batch)
        return result if self._matches_saved(read_digests, lenient) else None

    def _matches_saved(self, read_digests: dict[int, BatchDigests], lenient: bool) -> bool:
        """Return whether the reread batches' digests match the checkpoint's, by batch number.

        With `lenient`, a batch also matches if it has the same samples under a different
        augmentation.
        """
        state, source = self._state, self._source
        pairs = [
            (state.fields[n], fields)
            for n, (_, fields) in read_digests.items()
            if n in state.fields
        ]
        if all(
            state.marks.get(number, digest) == digest
            for number, (digest, _) in read_digests.items()
        ):
            return True
        same_indices = state.indices is not None and state.indices == source.indices
        if lenient and (have_same_samples(pairs) or (same_indices and source.is_noisy())):
            self._options.note(
                f"{source.name} goes on with the samples that were next. Their values differ from "
                "one reading to another, as under unseeded augmentation."
            )
            return True
        return False

    def _digests(self, batch: Any) -> BatchDigests:
        """Return the digest of a batch, and those of its fields."""
        if batch is _NO_BATCH:
            return END, []
        return batch_digest(batch), self._source.field_digests(batch)

    def _first_digest(self) -> int:
        """Reset the sampler, dataset or stream, and return the epoch's first batch's digest."""
        self._restorer.write_attributes(None, use_state_dict=False)
        return _digest_or_end(self._restorer.next_batch(self._restorer.open_epoch().batches))

    def _jump(self) -> SeekResult:
        """Start reading at batch `start` without skipping, by loading the stream's `state_dict`."""
        self._restorer.write_attributes(False, use_state_dict=False)
        start_snapshot, position = self._source.snapshot(), self._state.position
        batches = self._source.read(self._restorer.epoch, self._start, position)
        return SeekResult(batches, start_snapshot, position)

    def _seek_unverified(self) -> SeekResult:
        """Move the data to batch `start` without checking that it gives the same batches as before.

        This loads the stream's saved `state_dict` if there is one, and otherwise skips batches.
        """
        if self._state.position is not None:
            # The position may be that of another kind of stream.
            with contextlib.suppress(Exception):
                return self._jump()
        self._restorer.write_attributes(None, use_state_dict=False)
        result = self._restorer.open_epoch()
        for _ in range(self._start):
            self._restorer.next_batch(result.batches)
        return result

    def _report_mismatch(self) -> None:
        """Raise or warn that the resumed data does not give the batches that the saved run read."""
        problem = (
            f"{self._source.name} does not give the batches that it gave before batch "
            f"{self._start + 1:,}, so this epoch may repeat some samples and miss others"
        )
        if self._state.branch and self._options.exact_streams:
            raise ConfigError(
                f"Cannot branch within an epoch: {problem}. For other data, pass new_data=True."
            )
        fix = "Build it anew, as it was built then, and seed its order."
        self._options.refuse_or_warn(problem, fix)


def warn_of_changed_data(options: ResumeOptions, name: str) -> None:
    """Warn that the data `name` starts from its beginning, since it differs from the checkpoint's.

    This applies to a new run that starts from another run's checkpoint.
    """
    options.warn(
        f"{name} is built differently than in the run it branches from, so it starts afresh. "
        "If that is intended, pass new_data=True."
    )


def _peek(result: SeekResult, source: BatchSource | None = None) -> SeekResult:
    """Return a copy of `result` whose `first_batch` is the next batch of its `batches` iterator.

    The copy's iterator still yields that batch. If `source` is given, the copy's `position` is the
    `state_dict` that the stream in `source` had before that batch was read.
    """
    position = source.position() if source else result.position
    first = next(result.batches, _NO_BATCH)
    batches = iter(()) if first is _NO_BATCH else chain([first], result.batches)
    return SeekResult(batches, result.start_snapshot, position, first)


def _digest_or_end(batch: Any) -> int:
    """Return the digest of a batch, or the marker `END` if the epoch had no further batch."""
    return END if batch is _NO_BATCH else batch_digest(batch)
