"""What every kind of data gives the training: for each step, this worker's pieces."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.rank_agreement import BatchEvidence
from raytrainer.data.resume.epochs import EpochReader, ValidationReader
from raytrainer.data.resume.loader_state import LoaderState
from raytrainer.data.resume.source import BatchSource, ResumeOptions
from raytrainer.data.sample_count import count_samples
from raytrainer.utils.seeding import Key


class Microbatch(NamedTuple):
    number: int
    samples: int
    batch: Any
    counted: bool = True  # Else `samples` is a guess.
    of: int = 0  # Which of the step's batches it is, or is cut from.
    origin: Any = None  # In a replay: the rank that had it, and its indices.
    start: int = 0  # Where in its batch it begins, if it was cut from one.

    def within(self, batch: int, start: int = 0) -> Microbatch:
        return Microbatch(*self[:4], batch, self.origin, start) if batch or start else self

    @classmethod
    def whole(cls, number: int, batch: Any) -> Microbatch:
        samples, counted = count_samples(batch)
        return cls(number, samples, batch, counted)


Collate = Callable[[int, int], Microbatch]  # Makes a microbatch of a range of some loaded samples.


@dataclass
class StepBatch:
    """One step's data on one worker. `pieces` may be empty."""

    microbatches: list[Microbatch]
    batches: int  # How far it moves the position.
    last: bool = False  # Known to end the epoch. A stream's end shows only when it is reached.
    fingerprint: int = 0  # Workers that read the same data agree on this.
    contents: int = 0  # And on this, unless its loading has randomness of its own.
    lengths: Sequence[int] = ()  # Of its batches, if they were cut.
    indices: Sequence[Any] = ()  # Of each batch's samples, if the data has them.
    samples: Sequence[Any] = ()  # Of each batch, if this rank has read them all.
    numbers: Sequence[int] = ()  # Of its batches in the pass, if they have indices.
    per_rank: bool = False  # The data gave each rank its own part of each global batch.
    evidence: Callable[[], BatchEvidence] | None = (
        None  # If only a comparison can show that they agree.
    )


class ObjectCollectives(Protocol):
    """The collectives of a process group that a feed uses."""

    def all_gather_object(self, value: Any) -> list[Any]: ...

    def broadcast_object(self, value: Any) -> Any: ...


class StepLoader(ABC):
    """`key` seeds the order and the loading: the run's seed and the split."""

    batches: int | None = None  # In an epoch.
    batch_size: int | None = None
    samples: int | None = None
    own_split = False  # The data decides what each worker gets, so their number is fixed.
    source: BatchSource | None = None
    sliceable = False  # A smaller `micro` gives smaller pieces.
    collate_name = "The collate_fn"  # For messages.
    most: int | None = None  # A try-out ends each pass after this many windows.
    # It is called once, with the first batch of the first epoch as the source gives it.
    on_first_batch: Callable[[Any], None] | None = None

    def __init__(self, name: str, key: Key) -> None:
        self.name, self.key = name, key

    @abstractmethod
    def open(self, epoch: int, start: int, cut: BatchSplitter) -> Iterator[StepBatch]:
        """The windows of an epoch, after its first `start` batches."""

    def connect(  # noqa: B027 - optional.
        self, rank: int, ranks: int, on_first: Callable[[Callable[[], Any]], Any]
    ) -> None:
        """Join a new group, before anything is read. It is a collective.

        `on_first` calls a function on rank 0, and returns its result on every rank.
        """

    def read(self, epoch: int, start: int, cut: BatchSplitter) -> Iterator[StepBatch]:
        left = None if self.most is None else max(self.most - start // cut.batches, 0)
        return islice(self.open(epoch, start, cut), left)

    def load(self, window: StepBatch, batch: int, start: int, stop: int) -> Collate:
        """Load these samples of one of a window's batches again. It must have `lengths`."""
        raise NotImplementedError

    def fingerprint(self) -> dict[str, Any]:
        """Return facts for the job's identity that only this kind of feed can give."""
        return {}

    def first_batch(self, cut: BatchSplitter) -> Any:
        """Read what `on_first_batch` would get, and leave the data's attributes as they were."""
        return None

    def known_batches(self, cut: BatchSplitter) -> list[list[int]]:
        """The batch lengths of a full step and of the last one, where they are known."""
        return []

    def seek(self, epoch: int, start: int, cut: BatchSplitter) -> None:  # noqa: B027 - optional.
        """Go to where `open` will begin, and raise if the data is not what it was."""

    def advance(self, batches: int) -> None:  # noqa: B027 - optional.
        """A step has committed its window."""

    def end_pass(self) -> None:  # noqa: B027 - optional.
        """All workers have got through a validation. The next `open` is a new pass, not a redo."""

    def bookmark(self, epoch: int) -> LoaderState:
        """For going on in `epoch`, after the last window that was committed."""
        return LoaderState()

    def restore(self, bookmark: LoaderState) -> None:  # noqa: B027 - optional.
        """Take what `bookmark` returned."""

    def can_continue(self, bookmark: LoaderState) -> bool:
        """Whether a stored bookmark is enough to go on within its epoch, which else starts over."""
        return True

    @property
    def has_memory(self) -> bool:
        """Whether another worker could not go on in this one's place without its bookmark."""
        return False

    def share_fingerprints(self, epoch: int, group: ObjectCollectives) -> None:  # noqa: B027
        """All-gather a fingerprint of the step's batches, if each rank has data of its own."""

    def broadcast_fingerprints(self, group: ObjectCollectives) -> None:  # noqa: B027
        """Give a new group of workers the fingerprints that rank 0 has gathered."""

    def close(self) -> None:  # noqa: B027 - optional.
        """End any loader processes."""


class ResumableLoader(StepLoader):
    """Its order comes from the user's own objects. Only training data has a `care`."""

    source: BatchSource

    def __init__(self, source: BatchSource, care: ResumeOptions | None) -> None:
        super().__init__(source.name, source.key)
        self.source = source
        self._passes, self._repeats = (
            EpochReader(source, care) if care else None,
            ValidationReader(source),
        )

    def seek(self, epoch: int, start: int, cut: BatchSplitter) -> None:
        assert self._passes is not None
        self._seat(cut)
        self._passes.seek(epoch, start, cut.batches)

    def advance(self, batches: int) -> None:
        assert self._passes is not None
        self._passes.advance(batches)

    def first_batch(self, cut: BatchSplitter) -> Any:
        self._seat(cut)
        return self._repeats.first_batch()

    def end_pass(self) -> None:
        self._repeats.end_pass()

    def bookmark(self, epoch: int) -> LoaderState:
        assert self._passes is not None
        return self._passes.bookmark(epoch)

    def restore(self, bookmark: LoaderState) -> None:
        assert self._passes is not None
        self._passes.restore(bookmark)

    @property
    def has_memory(self) -> bool:
        return self.own_split and self._passes is not None and self._passes.has_memory

    def close(self) -> None:
        (self._passes or self.source).close()

    def _windows(self, epoch: int, start: int, cut: BatchSplitter) -> Iterator[list[Any]]:
        """Each step's batches, as the source gives them."""
        self._seat(cut)
        if self._passes is None:
            windows: Iterator[list[Any]] = islice(self._repeats.windows(), start, None)
        else:
            windows = self._passes.windows(epoch, start, cut.batches)
        is_first = not start and (self._passes is None or not epoch)
        return self._reporting(windows) if is_first and self.on_first_batch else windows

    def _reporting(self, windows: Iterator[list[Any]]) -> Iterator[list[Any]]:
        for window in windows:
            if (report := self.on_first_batch) is not None:
                self.on_first_batch = None
                report(window[0])
            yield window

    def _seat(self, cut: BatchSplitter) -> None:
        self.source.place = (cut.rank, cut.size) if self.own_split else ()


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # Each library has an error of its own for "I do not know".
        return None


def batch_size_of(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None)
    return size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
