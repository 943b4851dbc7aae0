"""Batches in an order that the user's own objects decide."""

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

from raytrainer.data.fingerprint import FieldMarks, columns_of, field_marks
from raytrainer.errors import ConfigError
from raytrainer.introspection.external_state import ExternalState
from raytrainer.introspection.generators import generators_in
from raytrainer.introspection.object_snapshot import ObjectSnapshot, has_state
from raytrainer.utils.pytree import copied
from raytrainer.utils.seeding import Key, reseed

_END = object()


@dataclass(frozen=True)
class ResumeOptions:
    """How data is to be resumed, and whom to tell.

    Attributes:
        busy: Shows that a long read makes headway.
        accepts_changes: The user has asked to go on whatever has changed.
        is_borrowed: The objects are the caller's, who may pass them to another fit.
        is_recovering: Whether the workers have changed since this call began.
        is_identified: Whether the rows have been compared with the job's stored identity.
    """

    exact_streams: bool = True
    warn: Callable[[str], None] = lambda text: None
    note: Callable[[str], None] = lambda text: None
    busy: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    accepts_changes: bool = False
    is_borrowed: bool = False
    is_recovering: Callable[[], bool] = lambda: False
    is_identified: Callable[[], bool] = lambda: False

    def object(self, what: str, fix: str) -> None:
        """Refuse a resume that would not be exact, or warn of it if the user has waived that."""
        if self.exact_streams and not self.accepts_changes:
            action = "go on after a change of workers" if self.is_recovering() else "resume"
            raise ConfigError(
                f"Cannot {action}: {what}. {fix} For other data, choose a new name or pass "
                'if_exists="restart". To go on as it is, pass if_exists="resume" or '
                "Recovery(exact_streams=False)."
            )
        self.warn(what)


class BatchSource(ABC):
    place: tuple[int, ...] = ()  # What a pass depends on besides its epoch.
    hides_state = False  # Loader processes keep their copies from one pass to the next.
    has_own_order = True  # The user's code decides the order, and not one of torch's samplers.
    seeded = False  # Its batches hold draws from generators of the user's that it seeds.
    epochal: Sequence[Any] = ()  # The objects that have a `set_epoch`.
    roots: Sequence[Any] = ()  # The user's objects that decide the order.
    indices: int | None = None  # A fingerprint of the pass's first indices, if they are known.

    def __init__(self, name: str, key: Key) -> None:
        self.name, self.key = name, key
        self._stream: Any = None  # That of the pass being read, if it has a position of its own.

    @abstractmethod
    def imprint(self) -> ObjectSnapshot:
        """Of the objects that decide the order."""

    @abstractmethod
    def read(self, epoch: int, start: int = 0, position: Any = None) -> Iterator[Any]:
        """A new pass: from its first batch, or from `position`, which is that of batch `start`."""

    @cached_property
    def outside(self) -> ExternalState:
        return ExternalState(self.imprint().code)

    @property
    def may_remember(self) -> bool:
        """Whether a pass may leave something in a closure or a global."""
        return self.outside.may_remember

    @property
    def keeps_its_state(self) -> bool:
        """Whether the user's objects still hold all that the passes did to them after `close`."""
        return not self.hides_state

    @property
    def can_pause(self) -> bool:
        """Whether the pass being read could go on after `close`."""
        return self.keeps_its_state

    def decides_order(self, path: str) -> bool:
        """Whether an attribute may bear on which samples come."""
        return True

    def fields(self, batch: Any) -> FieldMarks:
        return field_marks(columns_of(batch))

    def rows(self) -> int | None:
        """A digest of what its indices stand for, if that can be told without loading a sample."""
        return None

    def is_noisy(self) -> bool:
        """Whether every field of a sample differs when it is loaded twice under one seed."""
        return False

    def position(self) -> Any:
        """A copy of the stream's own position in the pass being read, if it has one."""
        return None if self._stream is None else copy.deepcopy(self._stream.state_dict())

    def copy(self, batch: Any) -> Any:
        """One that neither a step nor the next read can change."""
        return copied(batch)

    def set_epoch(self, epoch: int) -> None:
        for each in self.epochal:
            reseed(*self.key, "set_epoch", epoch)
            each.set_epoch(epoch)

    def shares_epochs(self, other: BatchSource | None) -> bool:
        """Whether telling `other` its epoch may have told this source's objects too."""
        return other is not None and not _beneath(self.epochal).isdisjoint(_beneath(other.epochal))

    def close(self) -> None:  # noqa: B027 - optional.
        """End any loader processes."""

    def _follow(self, stream: Any, position: Any) -> None:
        """`stream` is about to be read, from `position` if there is one."""
        self._stream = stream if has_state(stream) else None
        if position is not None:
            stream.load_state_dict(copy.deepcopy(position))


class StreamSnapshots:
    """Takes imprints of a stream that also hold the generators deep in its parts.

    An imprint enters neither a library's transform nor a data set that the stream wraps.
    """

    def __init__(self, path: str, root: Any, parts: Sequence[Any]) -> None:
        self._roots = {path: root}
        if found := generators_in(parts):
            seen = ObjectSnapshot(self._roots)
            hidden = {str(n): each for n, each in enumerate(found) if not seen.holds(each)}
            self._roots[f"{path}.<generators>"] = SimpleNamespace(**hidden)

    def take(self) -> ObjectSnapshot:
        return ObjectSnapshot(self._roots)


def with_epochs(*parts: Any) -> list[Any]:
    return list({id(part): part for part in parts if hasattr(part, "set_epoch")}.values())


def _beneath(parts: Sequence[Any], depth: int = 3) -> set[int]:
    """The ids of `parts`, and of the data sets that they wrap."""
    if not parts or not depth:
        return set()
    held = (each for part in parts for each in getattr(part, "__dict__", {}).values())
    items = (i for each in held for i in (each[:16] if type(each) in (list, tuple) else [each]))
    inner = [item for item in items if isinstance(item, Dataset) or hasattr(item, "set_epoch")]
    return set(map(id, parts)) | _beneath(inner, depth - 1)


def seeding(batches: Iterator[Any], start: int, seed: Callable[[int], None]) -> Iterator[Any]:
    """Calls `seed` with each batch's number before the batch is read."""
    for number in count(start):
        seed(number)
        if (batch := next(batches, _END)) is _END:
            return
        yield batch
