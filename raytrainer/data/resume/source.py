"""Defines `BatchSource`, which reads batches in an order that the user's own objects decide."""

from __future__ import annotations

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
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
    """Holds how strictly data is resumed, and the functions that report on it.

    Attributes:
        exact_streams: A resume must give exactly the batches that would have come next.
        warn: Reports a warning to the user.
        note: Reports information to the user.
        busy: Returns a context manager that shows that a long read is making progress.
        accepts_changes: The user has asked to continue whatever has changed.
        is_borrowed: The objects belong to the caller, who may pass them to another fit.
        is_recovering: Returns whether the workers have changed since this `fit` call began.
        is_identified: Returns whether the rows were compared with the job's stored identity.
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
    """Reads an epoch's batches from the user's objects, and exposes those objects' state."""

    # The rank and the world size, if the batches depend on them.
    rank_and_size: tuple[int, ...] = ()
    # Loader processes keep their copies of the data from epoch to epoch.
    has_state_in_workers = False
    has_own_order = True  # The user's code decides the order, and not one of torch's samplers.
    seeded = False  # It seeds the user's random generators, on which its batches depend.
    epoch_aware: Sequence[Any] = ()  # The objects that have a `set_epoch`.
    roots: Sequence[Any] = ()  # The user's objects that decide the order.
    indices: int | None = None  # A fingerprint of the epoch's first indices, if they are known.

    def __init__(self, name: str, key: Key) -> None:
        self.name, self.key = name, key
        self._stream: Any = None  # The stream being read, if it has a `state_dict`.

    @abstractmethod
    def snapshot(self) -> ObjectSnapshot:
        """Return a snapshot of the user's sampler, dataset or stream, which decides the order."""

    @abstractmethod
    def read(self, epoch: int, start: int = 0, position: Any = None) -> Iterator[Any]:
        """Start reading `epoch`: from its first batch, or from the `position` of batch `start`."""

    @cached_property
    def external_state(self) -> ExternalState:
        """The closures and globals that the user's data code refers to."""
        return ExternalState(self.snapshot().code)

    @property
    def may_keep_external_state(self) -> bool:
        """Whether reading an epoch may leave state in a closure or a global."""
        return self.external_state.may_keep_state

    @property
    def state_survives_close(self) -> bool:
        """Whether the data's state from past epochs survives `close`.

        State that only persistent loader processes hold does not.
        """
        return not self.has_state_in_workers

    @property
    def can_pause(self) -> bool:
        """Whether the epoch being read could continue after `close`."""
        return self.state_survives_close

    def decides_order(self, path: str) -> bool:
        """Return whether the attribute at `path` may affect which samples come next.

        By default every attribute may.
        """
        return True

    def field_digests(self, batch: Any) -> FieldDigests:
        """Return the digest of each field of a batch from this source."""
        return field_digests(columns_of(batch))

    def rows_digest(self) -> int | None:
        """Return None. Overrides return a digest of the dataset's rows, if no loading is needed."""
        return None

    def is_noisy(self) -> bool:
        """Return whether loading a sample twice under one seed changes all of its fields.

        The default is False. A source that can load single samples overrides it with a test.
        """
        return False

    def position(self) -> Any:
        """Return a copy of the `state_dict` of the stream being read, or None if it has none."""
        return None if self._stream is None else copy.deepcopy(self._stream.state_dict())

    def copy(self, batch: Any) -> Any:
        """Return a copy of `batch` that neither a step nor the next read can change."""
        return copy_batch(batch)

    def set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on each of the user's objects that has one, under the same seed."""
        for part in self.epoch_aware:
            reseed(*self.key, "set_epoch", epoch)
            part.set_epoch(epoch)

    def shares_epochs(self, other: BatchSource | None) -> bool:
        """Return whether `other.set_epoch` may also set the epoch of this source's objects."""
        return other is not None and not _ids_beneath(self.epoch_aware).isdisjoint(
            _ids_beneath(other.epoch_aware)
        )

    def close(self) -> None:  # noqa: B027 - optional.
        """Do nothing. A source that has loader processes overrides this to shut them down."""

    def _track_stream(self, stream: Any, position: Any) -> None:
        """Record the stream that is about to be read, and move it to `position` if one is given."""
        self._stream = stream if has_state_dict(stream) else None
        if position is not None:
            stream.load_state_dict(copy.deepcopy(position))


class StreamSnapshots:
    """Takes snapshots of a stream that include the random generators nested deep in its parts.

    A plain `ObjectSnapshot` enters neither a library's transform nor a dataset that the stream
    wraps.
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
    """Return the ids of `parts`, and of the datasets that they wrap."""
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
    """Yield the batches, calling `seed` with each one's number before it is read."""
    for number in count(start):
        seed(number)
        if (batch := next(batches, _END)) is _END:
            return
        yield batch
