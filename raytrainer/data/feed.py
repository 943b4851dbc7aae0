"""What every kind of data gives the training: for each step, this worker's pieces."""

from __future__ import annotations

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from raytrainer.data.cutting import Cut
from raytrainer.data.nested import leaves


class Piece(NamedTuple):
    number: int
    samples: int
    batch: Any


@dataclass
class Window:
    """One step's data on one worker. `pieces` may be empty."""

    pieces: list[Piece]
    batches: int  # How far it moves the position.
    last: bool = False  # Known to end the epoch. A stream's end shows only when it is reached.
    fingerprint: int = 0  # Workers that read the same data agree on this.
    state: Any = None  # A stream's own position after this window.


class Feed(ABC):
    """`key` seeds the order and the loading: the run's seed and the split."""

    batches: int | None = None  # In an epoch.
    batch_size: int | None = None
    samples: int | None = None
    own_split = False  # The data decides what each worker gets, so their number is fixed.
    resumable = True  # Its order can be read again.
    sliceable = False  # A smaller `micro` gives smaller pieces.

    def __init__(self, name: str, key: tuple[int | str, ...]) -> None:
        self.name, self.key = name, key

    @abstractmethod
    def open(self, epoch: int, start: int, cut: Cut, state: Any = None) -> Iterator[Window]:
        """The windows of an epoch, after its first `start` batches."""

    def known_batches(self, cut: Cut) -> list[list[int]]:
        """The batch lengths of a full step and of the last one, where they are known."""
        return []

    def end_pass(self) -> None:  # noqa: B027 - optional.
        """All workers have got through a validation. The next `open` is a new pass, not a redo."""

    def close(self) -> None:  # noqa: B027 - optional.
        """End any loader processes."""


class Head:
    """The first batches of a pass over a stream that keeps its own position.

    Before them the stream has no position to go back to. So they are kept, for when the first
    step or the whole validation has to be redone.
    """

    def __init__(self) -> None:
        self._kept: tuple[object, list[Any], Any] | None = None

    def keep(self, key: object, batches: list[Any], after: Any) -> None:
        self._kept = key, _copied(batches), after

    def recall(self, key: object) -> tuple[list[Any], Any] | None:
        """The batches, and the position after them: `None` if they were all that there is."""
        if self._kept is None or self._kept[0] != key:
            return None
        return _copied(self._kept[1]), self._kept[2]


def _copied(batches: list[Any]) -> list[Any]:
    """A step may change its batch in place."""
    # A view is cloned, since `deepcopy` would take all that it is a view of.
    views = {id(leaf): leaf.detach().clone() for leaf in leaves(batches) if torch.is_tensor(leaf)}
    with contextlib.suppress(TypeError, RuntimeError):  # Such as samples that hold open files.
        return copy.deepcopy(batches, views)
    return batches


def has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
