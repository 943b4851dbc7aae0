"""Records what a sampler sets on its data set, so that each batch is loaded under its own settings.

A plain loop loads a batch before it asks the sampler for the next. Here the sampler may be further
on: a step has several batches, a step is redone, or loader processes work ahead on their own copy.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count, islice
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from raytrainer.introspection import value_state
from raytrainer.introspection.object_graph import SHORT, Path, attributes_of, reachable
from raytrainer.utils.pytree import SCALARS, fingerprint

Assignments = Sequence[tuple[Path, Any]]

_OBJECTS = 2_000  # The most that are looked at beneath the data set.
_END = object()


class _Absent:
    """Stands for the value of an attribute or a key that is not there."""


class _Change(NamedTuple):
    batch: int  # It was made while this batch was drawn.
    path: Path
    before: Any


class SamplerSettings:
    """Watches the attributes of `dataset` and of its parts, with their small containers and arrays.

    `saved` has the settings as its attribute `values`, once there are any. A resume replays them.
    """

    def __init__(self, dataset: Any) -> None:
        self.saved = SimpleNamespace()
        self.ahead = 2  # The most batches by which the sampler can be ahead of an uncommitted one.
        self._dataset, self._is_open = dataset, False
        self._changes: deque[_Change] = deque()
        self._originals: dict[Path, tuple[Any, Any]] = {}  # Each object, and what it held.
        self._forked: dict[Path, Any] = {}

    @property
    def values(self) -> dict[Path, Any]:
        return dict(getattr(self.saved, "values", ()))

    def open(self) -> None:
        """Begin a pass. At first, and after a `close`, the data set gets the saved settings."""
        self._changes.clear()
        for path, value in () if self._is_open else self.values.items():
            with contextlib.suppress(LookupError, TypeError):  # A branch may have other data.
                current = _get(self._dataset, path)
                self._remember(path, current, _copy(current))
                alike = type(current) is type(value) and _is_small(current)
                _set(self._dataset, path, value_state.refilled(current, value) if alike else value)
        self._is_open = True

    def watching(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the sampler's batches, and record what drawing each one has changed."""
        self._look()
        for number in count():
            places = [place.copy() for _, place in self._places]
            insides = [_copy(value) for _, value in self._small]
            batch = next(batches, _END)
            if changes := list(self._differences(places, insides)):
                self._record(number, changes, insides)
            if batch is _END:
                return
            yield batch

    def at(self, batch: int) -> Assignments:
        """Return what takes the data set back to where it stood once this batch was drawn."""
        return [(each.path, each.before) for each in reversed(self._changes) if each.batch > batch]

    def fork(self) -> None:
        """Note that loader processes are about to copy the data set."""
        self._forked = self.values

    def for_process(self, batch: int) -> bytes:
        """Return what `at` does for a loader process's copy, pickled. It is empty if nothing is."""
        new = [(p, v) for p, v in self.values.items() if self._forked.get(p, _END) is not v]
        assignments = [*new, *self.at(batch)]
        return bytes(cloudpickle.dumps(assignments)) if assignments else b""

    def close(self) -> None:
        """Give the data set back as it was before the sampler set anything."""
        while self._originals:
            path, (value, held) = self._originals.popitem()
            with contextlib.suppress(LookupError, TypeError):  # Others have replaced its owner.
                _set(
                    self._dataset,
                    path,
                    value if held is value else value_state.refilled(value, held),
                )
        self._is_open = False

    def reset(self) -> None:
        """Give the data set back, and forget the settings."""
        self.close()
        vars(self.saved).clear()

    def _look(self) -> None:
        objects = islice(reachable(self._dataset), _OBJECTS)
        places = ((path, _place(value)) for path, value in objects if None not in path)
        self._places = [
            (p, at) for p, at in places if isinstance(at, dict) and len(at) <= 4 * SHORT
        ]
        self._small = [
            ((*path, key), value)
            for path, place in self._places
            for key, value in place.items()
            if _is_small(value)
        ]

    def _differences(self, places: list[Any], insides: list[Any]) -> Iterator[tuple[Path, Any]]:
        """Yield each path whose value has changed, with the object that was there."""
        for (path, now), before in zip(self._places, places, strict=True):
            if len(now) != len(before) or not all(map(is_, now.values(), before.values())):
                for key in before | now:
                    if now.get(key, _Absent) is not (old := before.get(key, _Absent)):
                        yield (*path, key), old
        for (path, value), held in zip(self._small, insides, strict=True):
            if not _holds(value, held):
                yield path, value

    def _record(self, batch: int, changes: Assignments, insides: list[Any]) -> None:
        held = {id(value): each for (_, value), each in zip(self._small, insides, strict=True)}
        values, structural, done = self.values, False, list[Path]()
        for path, old in sorted(changes, key=lambda change: len(change[0])):
            if any(_is_within(path, each) for each in done):
                continue
            done.append(path)
            before, new = held.get(id(old), old), _get(self._dataset, path)
            self._remember(path, old, before)
            self._changes.append(_Change(batch, path, before))
            values = {p: value for p, value in values.items() if not _is_within(p, path)}
            values[path] = _copy(new)
            structural |= not SCALARS.issuperset((type(old), type(new)))
        self.saved.values = tuple(values.items())
        while self._changes[0].batch < batch - self.ahead:
            self._changes.popleft()
        if structural:
            self._look()

    def _remember(self, path: Path, value: Any, held: Any) -> None:
        if not any(_is_within(path, each) for each in self._originals):
            self._originals[path] = value, held


@contextlib.contextmanager
def applied(dataset: Any, assignments: Assignments | bytes) -> Iterator[None]:
    """Give `dataset` the settings from `at` or `for_process` for the length of the block."""
    if isinstance(assignments, bytes):
        assignments = cloudpickle.loads(assignments) if assignments else ()
    undo = []
    try:
        for path, value in assignments:
            undo.append((path, _get(dataset, path)))
            _set(dataset, path, value)
        yield
    finally:
        for path, value in reversed(undo):
            _set(dataset, path, value)


def _place(value: Any) -> Any:
    """Return what a path's next key is looked up in."""
    is_container = issubclass(type(value), dict | list | tuple | deque)
    return value if is_container and not attributes_of(value) else attributes_of(value)


def _owner(dataset: Any, path: Path) -> Any:
    place = _place(dataset)
    for key in path[:-1]:
        place = _place(place[key])
    return place


def _get(dataset: Any, path: Path) -> Any:
    place = _owner(dataset, path)
    return place[path[-1]] if path[-1] in place else _Absent  # noqa: SIM401 - it may be no dict.


def _set(dataset: Any, path: Path, value: Any) -> None:
    if value is not _Absent:
        _owner(dataset, path)[path[-1]] = value
    elif path[-1] in (place := _owner(dataset, path)):
        del place[path[-1]]


def _is_within(path: Path, outer: Path) -> bool:
    return path[: len(outer)] == outer


def _is_small(value: Any) -> bool:
    """Whether it can change in place, and is cheap to compare for every batch."""
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout == torch.strided and value.numel() <= SHORT
    if type(value) is np.ndarray:
        return value.size <= SHORT and not value.dtype.hasobject
    return type(value) in (list, deque) and len(value) <= SHORT


def _copy(value: Any) -> Any:
    return value_state.inside(value) if _is_small(value) else value


def _holds(value: Any, held: Any) -> bool:
    if isinstance(value, list | deque):
        return len(value) == len(held) and all(map(is_, value, held))
    return fingerprint(value) == fingerprint(held)
