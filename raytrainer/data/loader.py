"""Defines `StepLoader`, the interface through which training gets each step's microbatches.

A `StepBatch` is one rank's share of the batches that one optimizer step accumulates. Data is called
presharded if the user has split it among the ranks, as with `Shards`.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.rank_agreement import BatchEvidence
from raytrainer.data.resume.epoch_reader import EpochReader
from raytrainer.data.resume.saved_position import LoaderState
from raytrainer.data.resume.source import BatchSource, ResumeOptions
from raytrainer.data.resume.validation_reader import ValidationReader
from raytrainer.data.sample_count import count_samples
from raytrainer.utils.seeding import Key


class Microbatch(NamedTuple):
    """Holds the collated samples of one forward pass, and their place in the global batch."""

    number: int  # Orders the step's microbatches over all ranks.
    samples: int  # How many it holds.
    batch: Any
    is_count_exact: bool = True  # If False, `samples` is a guess.
    batch_index: int = 0  # The index of the step's batch that it was split from.
    # In `predict`, its `SampleOrigins`. In a replay, the rank that had it and its indices.
    origin: Any = None
    start: int = 0  # The offset of its first sample within the batch that it was split from.

    def placed_at(self, batch_index: int, start: int = 0) -> Microbatch:
        """Return this microbatch, labeled with the place in a global batch that it was split from.

        `batch_index` counts the batches of one optimizer step, and `start` is the offset of the
        microbatch's first sample in that batch.
        """
        if batch_index or start:
            return Microbatch(*self[:4], batch_index, self.origin, start)
        return self

    @classmethod
    def from_batch(cls, number: int, batch: Any) -> Microbatch:
        """Wrap a collated batch as one microbatch, inferring its number of samples."""
        samples, is_exact = count_samples(batch)
        return cls(number, samples, batch, is_exact)


# A function of `(start, stop)` that collates that range of loaded samples into a microbatch.
Collate = Callable[[int, int], Microbatch]


@dataclass
class StepBatch:
    """Holds one rank's microbatches for one optimizer step, and metadata of the step's batches.

    The metadata includes the lengths, sample indices and fingerprints of the global batches that
    the microbatches come from. `microbatches` is empty if the rank gets no samples in this step.
    """

    microbatches: list[Microbatch]
    num_batches: int  # The number of batches by which the step advances the epoch.
    # The step is known to end the epoch. A stream's end shows only when it is reached.
    is_last: bool = False
    fingerprint: int = 0  # Equal on all ranks that read the same data.
    # This is also equal on those ranks, unless loading has randomness of its own.
    content_fingerprint: int = 0
    lengths: Sequence[int] = ()  # The length of each batch, if the batches were split.
    indices: Sequence[Any] = ()  # The sample indices of each batch, if the data has indices.
    samples: Sequence[Any] = ()  # The samples of each batch, if this rank has read them all.
    batch_numbers: Sequence[int] = ()  # Each batch's number in the epoch, if the data has indices.
    per_rank: bool = False  # The data gave each rank its own part of each global batch.
    # Set if only a comparison of fields can show that the ranks have the same samples.
    evidence: Callable[[], BatchEvidence] | None = None


class ObjectCollectives(Protocol):
    """Declares the collectives that a loader needs from a `ProcessGroup`."""

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in rank order."""

    def broadcast_object(self, value: Any) -> Any:
        """Return rank 0's `value` on every rank."""


class StepLoader(ABC):
    """Gives this rank its microbatches for each optimizer step of an epoch, as a `StepBatch`.

    Each kind of data has its own subclass. `name` identifies the data in messages. `key` seeds the
    order and the loading: it holds the run's seed, and whether this is training or validation data.
    """

    batches_per_epoch: int | None = None  # None if the length is unknown.
    batch_size: int | None = None  # The global batch size.
    num_samples: int | None = None  # The length of the dataset.
    is_presharded = False  # The data decides what each rank gets, so the world size is fixed.
    source: BatchSource | None = None
    sliceable = False  # Its batches can be split into smaller microbatches.
    collate_name = "The collate_fn"  # Messages use this name.
    max_batches: int | None = None  # The user's limit on an epoch's batches. See `limit`.
    max_steps: int | None = None  # A short trial run ends each epoch after this many steps.
    # Called once, with the first batch of the first epoch as the source gives it.
    on_first_batch: Callable[[Any], None] | None = None
    data: Any = None  # What the user has passed as data.
    # Returns the context in which the user's code runs when samples are loaded again.
    reloading: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def __init__(self, name: str, key: Key) -> None:
        self.name, self.key = name, key

    @abstractmethod
    def open(self, epoch: int, start: int, splitter: BatchSplitter) -> Iterator[StepBatch]:
        """Return an iterator over this rank's data for each step of `epoch`, from batch `start`."""

    def limit(self, max_batches: int | None) -> None:
        """Make each epoch consist of at most its first `max_batches` global batches.

        Data of unknown length is taken to have that many. None sets no limit.
        """
        if max_batches is not None:
            self.max_batches = max_batches
            self.batches_per_epoch = min(self.batches_per_epoch or max_batches, max_batches)
            if self.source is not None:
                self.source.max_batches = max_batches

    def connect(  # noqa: B027 - optional.
        self, rank: int, world_size: int, run_on_rank_zero: Callable[[Callable[[], Any]], Any]
    ) -> None:
        """Set up an actor that all ranks share, if the loader needs one. The default does nothing.

        This is a collective, which runs in each new process group before anything is read.
        `run_on_rank_zero` calls a function on rank 0, and returns its result on every rank.
        """

    def open_limited(self, epoch: int, start: int, splitter: BatchSplitter) -> Iterator[StepBatch]:
        """Return an iterator over this rank's microbatches for each step, up to a step limit.

        It begins at batch `start` of `epoch`. If `self.max_steps` is set, as in a short trial run,
        it ends after that many steps, counted from the beginning of the epoch.
        """
        steps_left = (
            None
            if self.max_steps is None
            else max(self.max_steps - start // splitter.batches_per_step, 0)
        )
        return islice(self.open(epoch, start, splitter), steps_left)

    def reload(self, step_batch: StepBatch, batch: int, start: int, stop: int) -> Collate:
        """Load samples `start` to `stop` of the step's batch number `batch` again.

        Return a function that collates any range of those samples into a microbatch.
        """

        def collate_in_scope(low: int, high: int) -> Microbatch:
            with self.reloading():
                return collate(low, high)

        with self.reloading():
            collate = self.reload_samples(step_batch, batch, start, stop)
        return collate_in_scope

    def reload_samples(self, step_batch: StepBatch, batch: int, start: int, stop: int) -> Collate:
        """Do the work of `reload`. Only a loader that sets `StepBatch.lengths` implements this."""
        raise NotImplementedError

    def fingerprint(self) -> dict[str, Any]:
        """Return named sizes and digests of the data, by which a resume detects changed data.

        The default is an empty dict.
        """
        return {}

    def first_batch(self, splitter: BatchSplitter) -> Any:
        """Return the data's first batch without consuming it. The default returns None."""
        return None

    def known_batch_lengths(self, splitter: BatchSplitter) -> list[list[int]]:
        """Return the batch sizes that optimizer steps will have, if they are known in advance.

        The result has one list of sizes for a full step, and one for a shorter last step, each only
        if the epoch has such a step. The default returns no lists, meaning that the sizes are
        unknown.
        """
        return []

    def seek(self, epoch: int, start: int, splitter: BatchSplitter) -> None:  # noqa: B027
        """Move to batch `start` of `epoch`, and raise if the data has changed since it was saved.

        The default does nothing.
        """

    def advance(self, batches: int) -> None:  # noqa: B027 - optional.
        """Move the data position past a completed step's `batches`. The default does nothing."""

    def end_eval_pass(self) -> None:  # noqa: B027 - optional.
        """Mark an evaluation pass as complete, so that the next pass is not treated as its retry.

        The default does nothing.
        """

    def capture_state(self, epoch: int) -> LoaderState:
        """Return the data position after the last completed optimizer step, for a checkpoint.

        The default is a blank `LoaderState`.
        """
        return LoaderState()

    def restore_state(self, state: LoaderState) -> None:  # noqa: B027 - optional.
        """Load a data position that `capture_state` returned. The default does nothing."""

    def can_resume_mid_epoch(self, state: LoaderState) -> bool:
        """Return whether the saved data position `state` allows resuming within its epoch.

        If not, that epoch has to start again. The default is True.
        """
        return True

    @property
    def has_local_state(self) -> bool:
        """Whether this rank's data has state of its own, such as a stream's read cursor.

        If this worker is lost, the worker that replaces it needs that state. The default is False.
        """
        return False

    @property
    def resumes_only_between_epochs(self) -> bool:
        """Whether a position within an epoch could not be restored. The default is False."""
        return False

    def all_gather_fingerprints(self, epoch: int, group: ObjectCollectives) -> None:  # noqa: B027
        """Share digests of each rank's current batch among all ranks, in case a worker is lost.

        The digests later verify that the lost worker's replacement reads the same data. Only
        `ShardsLoader`, whose data differs by rank, needs this. The default does nothing.
        """

    def broadcast_fingerprints(self, group: ObjectCollectives) -> None:  # noqa: B027
        """Send the batch digests that rank 0 has gathered to all workers of a new process group.

        A lost worker's replacement uses them to verify that it reads the same data. Only
        `ShardsLoader`, whose data differs by rank, needs this. The default does nothing.
        """

    def close(self) -> None:  # noqa: B027 - optional.
        """Shut down the processes or actors that load the data. The default does nothing."""


class ResumableLoader(StepLoader):
    """Reads batches from the user's sampler or stream, and resumes them at the exact batch.

    `source` wraps that sampler or stream. Training data comes with `options`, and is read by an
    `EpochReader`. Validation data has `options=None`, and is read by a `ValidationReader`.
    """

    source: BatchSource

    def __init__(self, source: BatchSource, options: ResumeOptions | None) -> None:
        super().__init__(source.name, source.key)
        self.source = source
        self._epoch_reader = EpochReader(source, options) if options else None
        self._validation_reader = ValidationReader(source)

    def seek(self, epoch: int, start: int, splitter: BatchSplitter) -> None:
        assert self._epoch_reader is not None
        self._set_rank(splitter)
        self._epoch_reader.seek(epoch, start, splitter.batches_per_step)

    def advance(self, batches: int) -> None:
        assert self._epoch_reader is not None
        self._epoch_reader.advance(batches)

    def first_batch(self, splitter: BatchSplitter) -> Any:
        self._set_rank(splitter)
        return self._validation_reader.first_batch()

    def end_eval_pass(self) -> None:
        self._validation_reader.end_eval_pass()

    def capture_state(self, epoch: int) -> LoaderState:
        assert self._epoch_reader is not None
        return self._epoch_reader.capture_state(epoch)

    def restore_state(self, state: LoaderState) -> None:
        assert self._epoch_reader is not None
        self._epoch_reader.restore_state(state)

    @property
    def has_local_state(self) -> bool:
        return self.resumes_only_between_epochs or (
            self.is_presharded
            and self._epoch_reader is not None
            and self._epoch_reader.has_local_state
        )

    @property
    def resumes_only_between_epochs(self) -> bool:
        return self._epoch_reader is not None and self._epoch_reader.lacks_position

    def close(self) -> None:
        (self._epoch_reader or self.source).close()

    def _read_steps(self, epoch: int, start: int, splitter: BatchSplitter) -> Iterator[list[Any]]:
        """Return an iterator over each step's list of batches, not yet split among the ranks."""
        self._set_rank(splitter)
        if self._epoch_reader is None:
            steps: Iterator[list[Any]] = islice(self._validation_reader.read_steps(), start, None)
        else:
            steps = self._epoch_reader.read_steps(epoch, start, splitter.batches_per_step)
        is_first = not start and (self._epoch_reader is None or not epoch)
        return self._report_first_batch(steps) if is_first and self.on_first_batch else steps

    def _report_first_batch(self, steps: Iterator[list[Any]]) -> Iterator[list[Any]]:
        """Yield each step's batches unchanged, and call `on_first_batch` with the very first one.

        That callback fingerprints the batch, so that a later resume can detect changed data.
        """
        for batches in steps:
            if (report := self.on_first_batch) is not None:
                self.on_first_batch = None
                report(batches[0])
            yield batches

    def _set_rank(self, splitter: BatchSplitter) -> None:
        """Pass the rank and world size on to `self.source`, if the user shards the data by rank."""
        self.source.rank_and_size = (
            (splitter.rank, splitter.world_size) if self.is_presharded else ()
        )


def length_of(value: Any) -> int | None:
    """Return `len(value)`, or None if it has no known length."""
    try:
        return len(value)
    except Exception:  # Libraries raise different errors for an unknown length.
        return None


def batch_size_of(loader: Any) -> int | None:
    """Return the batch size of a loader or of its batch sampler, or None if neither has one."""
    size = getattr(loader, "batch_size", None)
    return size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
