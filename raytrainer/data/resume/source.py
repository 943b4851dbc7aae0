"""Defines `BatchSource`, the interface that reads batches from the user's sampler or stream."""

from __future__ import annotations

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

from torch.utils.data import Dataset

from raytrainer.data.fingerprint import FieldDigests, columns_of, field_digests
from raytrainer.errors import ConfigError
from raytrainer.introspection.external_state import ExternalState
from raytrainer.introspection.generators import find_generators
from raytrainer.introspection.object_snapshot import ObjectSnapshot, has_state_dict
from raytrainer.utils.pytree import copy_batch
from raytrainer.utils.seeding import Key, reseed

_END = object()


@dataclass(frozen=True)
class ResumeOptions:
    """Holds the settings for resuming the training data, and callbacks for reporting to the user.

    Attributes:
        exact_streams: A resume must give exactly the batches that would have come next.
        warn: Reports a warning to the user.
        note: Reports information to the user.
        busy: Returns a context manager that keeps a long read from being taken for a hang.
        accepts_changes: The user has asked to resume even if the data has changed.
        is_borrowed: The sampler or stream belongs to the caller, who may pass it to another `fit`.
        is_recovering: Returns whether the set of workers has changed since this `fit` call began.
        is_identified: Returns whether the dataset's samples were already compared with the
            description of the data that is stored with the run.
    """

    exact_streams: bool = True
    warn: Callable[[str], None] = lambda text: None
    note: Callable[[str], None] = lambda text: None
    busy: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    accepts_changes: bool = False
    is_borrowed: bool = False
    is_recovering: Callable[[], bool] = lambda: False
    is_identified: Callable[[], bool] = lambda: False

    def refuse_or_warn(self, problem: str, fix: str) -> None:
        """Raise `ConfigError` for an inexact resume, or only warn if the user has allowed one."""
        if self.exact_streams and not self.accepts_changes:
            action = "go on after a change of workers" if self.is_recovering() else "resume"
            raise ConfigError(
                f"Cannot {action}: {problem}. {fix} For other data, choose a new name or pass "
                'if_exists="restart". To go on as it is, pass if_exists="resume" or '
                "Recovery(exact_streams=False)."
            )
        self.warn(problem)


class BatchSource(ABC):
    """Reads an epoch's batches from the user's sampler or stream, whose state it can snapshot."""

    # The rank and the world size, if the batches depend on them.
    rank_and_size: tuple[int, ...] = ()
    max_batches: int | None = None  # No epoch reads more batches than this.
    # Loader processes keep their copies of the dataset from epoch to epoch.
    has_state_in_loader_processes = False
    has_own_order = True  # The user's code decides the order, and not one of torch's samplers.
    seeded = False  # It seeds the user's random generators, on which its batches depend.
    epoch_aware: Sequence[Any] = ()  # The objects that have a `set_epoch`.
    roots: Sequence[Any] = ()  # The user's objects that decide the order.
    indices: int | None = None  # A fingerprint of the epoch's first indices, if they are known.
    is_reading = False  # The user's sampler or stream is running, as opposed to a `collate_fn`.
    may_use_model = False  # Some of the data's code refers to the model or to `context()`.
    uses_model = False  # Its batches may depend on the trained weights.
    runs_model = False  # It has been seen to call the model, and not only to refer to it.
    holds_modules = False  # It has taken the model or a frozen module from `context()`.
    position_lags = False  # Its `state_dict` did not change with the epoch's first batch.

    def __init__(self, name: str, key: Key) -> None:
        self.name, self.key = name, key
        self._stream: Any = None  # The stream being read, if it has a `state_dict`.

    @abstractmethod
    def snapshot(self) -> ObjectSnapshot:
        """Return a snapshot of the attributes of the user's sampler, dataset or stream.

        Those attributes decide the order of the samples.
        """

    def read(self, epoch: int, start: int = 0, position: Any = None) -> Iterator[Any]:
        """Return an iterator over the batches of `epoch`, up to `max_batches`.

        It begins at the first batch, unless `position` is given. That is the stream's saved
        `state_dict` at batch `start`, and the iterator then begins there.
        """
        batches = self.read_all(epoch, start, position)
        if self.max_batches is None:
            return batches
        return self._yield_limited(islice(batches, max(self.max_batches - start, 0)))

    @abstractmethod
    def read_all(self, epoch: int, start: int, position: Any) -> Iterator[Any]:
        """Do the work of `read`, without the limit."""

    def end_epoch_early(self) -> None:  # noqa: B027 - optional.
        """Clean up as at the end of the data, which `max_batches` keeps a read from reaching."""

    def _yield_limited(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches that the limit allows, and then end the epoch."""
        yield from batches
        self.end_epoch_early()

    @cached_property
    def external_state(self) -> ExternalState:
        """The closure variables and globals that the user's data-loading code refers to.

        They may hold state outside the sampler or dataset, which a checkpoint does not store.
        """
        return ExternalState(self.snapshot().code)

    @property
    def references_training(self) -> bool:
        """Whether the user's objects or code refer to some model, a callback or `context()`."""
        return self.external_state.references_training or self.snapshot().references_training

    @property
    def has_position(self) -> bool:
        """Whether the stream being read has a `state_dict` that says what comes next."""
        return self._stream is not None and not self.position_lags

    @property
    def may_keep_external_state(self) -> bool:
        """Whether the user's loading code may keep state across epochs in closures or globals."""
        return self.external_state.may_keep_state

    @property
    def state_survives_close(self) -> bool:
        """Whether the sampler or dataset keeps the state of past epochs after `close`.

        State that only persistent `DataLoader` worker processes hold is lost.
        """
        return not self.has_state_in_loader_processes

    @property
    def can_pause(self) -> bool:
        """Whether a later `fit` call could continue the current epoch's iterator after `close`."""
        return self.state_survives_close

    def decides_order(self, path: str) -> bool:
        """Return whether the sampler or dataset attribute at `path` may affect the sample order.

        By default every attribute may.
        """
        return True

    def field_digests(self, batch: Any) -> FieldDigests:
        """Return the digest of each field of a batch from this source."""
        return field_digests(columns_of(batch))

    def rows_digest(self) -> int | None:
        """Return a digest of the dataset's samples, by which a resume detects changed data.

        Return None if the samples would have to be loaded for that, as this default does.
        """
        return None

    def is_noisy(self) -> bool:
        """Return whether the dataset has unseeded randomness that affects every field of a sample.

        Comparing values then cannot show that two batches hold the same samples. The default is
        False. A subclass that can load single samples tests it by loading one twice under the same
        seed.
        """
        return False

    def position(self) -> Any:
        """Return a copy of the `state_dict` of the stream being read, or None if it has none."""
        return None if self._stream is None else copy.deepcopy(self._stream.state_dict())

    def copy(self, batch: Any) -> Any:
        """Return a copy of `batch` that neither the step function nor a later read can change."""
        return copy_batch(batch)

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on each of the user's samplers and datasets that has this method.

        The global random generators get the same epoch-specific seed before each call.
        """
        for part in self.epoch_aware:
            reseed(*self.key, "set_epoch", epoch)
            part.set_epoch(epoch)

    def shares_epochs(self, other: BatchSource | None) -> bool:
        """Return whether setting the epoch on `other` may also change this source's epoch.

        That is so if both use the same dataset or sampler, as training and validation data may, and
        `set_epoch` calls can reach it.
        """
        return other is not None and not _ids_beneath(self.epoch_aware).isdisjoint(
            _ids_beneath(other.epoch_aware)
        )

    def close(self) -> None:  # noqa: B027 - optional.
        """Release the resources used to read batches, such as `DataLoader` worker processes.

        The default does nothing.
        """

    def _track_stream(self, stream: Any, position: Any) -> None:
        """Remember `stream` so that its `state_dict` can be saved, and load `position` into it.

        `position` is an earlier `state_dict` of the stream, or None to load nothing.
        """
        self._stream = stream if has_state_dict(stream) else None
        if position is not None:
            stream.load_state_dict(copy.deepcopy(position))


class StreamSnapshots:
    """Snapshots the attributes of a streaming dataset, including deeply nested random generators.

    A plain `ObjectSnapshot` would miss the generators inside a library's transform, or inside a
    dataset that the stream wraps.
    """

    def __init__(self, path: str, root: Any, parts: Sequence[Any]) -> None:
        self._roots = {path: root}
        if generators := find_generators(parts):
            snapshot = ObjectSnapshot(self._roots)
            hidden = {
                str(n): generator
                for n, generator in enumerate(generators)
                if not snapshot.contains_object(generator)
            }
            self._roots[f"{path}.<generators>"] = SimpleNamespace(**hidden)

    def take(self) -> ObjectSnapshot:
        """Return a snapshot of the stream and its nested random generators."""
        return ObjectSnapshot(self._roots)


def with_set_epoch(*parts: Any) -> list[Any]:
    """Return those of the given objects that have a `set_epoch` method, without duplicates."""
    return list({id(part): part for part in parts if hasattr(part, "set_epoch")}.values())


def _ids_beneath(parts: Sequence[Any], depth: int = 3) -> set[int]:
    """Return the `id()` of each dataset or sampler in `parts`, and of those that they wrap."""
    if not parts or not depth:
        return set()
    attributes = (value for part in parts for value in getattr(part, "__dict__", {}).values())
    items = (
        item
        for value in attributes
        for item in (value[:16] if type(value) in (list, tuple) else [value])
    )
    inner = [item for item in items if isinstance(item, Dataset) or hasattr(item, "set_epoch")]
    return set(map(id, parts)) | _ids_beneath(inner, depth - 1)


def seed_each_batch(
    batches: Iterator[Any], start: int, seed: Callable[[int], None]
) -> Iterator[Any]:
    """Yield the batches, calling `seed(number)` before reading each. Numbers count from `start`."""
    for number in count(start):
        seed(number)
        if (batch := next(batches, _END)) is _END:
            return
        yield batch
