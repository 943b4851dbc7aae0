"""Loads each batch with the dataset attributes that the sampler had set when it drew that batch.

Such an attribute is called a setting. An example is the image size in multi-scale training. A plain
training loop loads a batch before it asks the sampler for the next. In raytrainer the sampler may
be further ahead: a step has several batches, a step is retried, or `DataLoader` worker processes
work ahead on their own copy of the dataset. So the sampler's changes are recorded batch by batch.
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
from raytrainer.introspection.object_graph import (
    MAX_FOLLOWED_ITEMS,
    Path,
    attributes_of,
    walk_objects,
)
from raytrainer.utils.hashing import fingerprint
from raytrainer.utils.pytree import SCALARS

Assignments = Sequence[tuple[Path, Any]]

_MAX_OBJECTS = 2_000  # The most objects that are watched beneath the dataset.
_END = object()


class _Absent:
    """Stands for the value of an attribute or a key that does not exist."""


class _Change(NamedTuple):
    """Holds the value that a dataset attribute had before the sampler changed it."""

    batch: int  # The change was made while this batch was drawn.
    path: Path
    before: Any


class SamplerSideEffects:
    """Tracks the attributes that a sampler sets on its dataset, such as a per-batch image size.

    In-place changes to the dataset's small containers and arrays count too. Once the sampler has
    changed an attribute, this object's `saved.values` holds the current value of each changed
    attribute. A resume reproduces those values by running the sampler again.
    """

    def __init__(self, dataset: Any) -> None:
        self.saved = SimpleNamespace()
        # The most batches by which the sampler can be ahead of an uncommitted one.
        self.max_lookahead = 2
        self._dataset, self._is_open = dataset, False
        self._changes: deque[_Change] = deque()
        # Each original object, and a copy of its contents.
        self._originals: dict[Path, tuple[Any, Any]] = {}
        self._values_at_fork: dict[Path, Any] = {}

    @property
    def values(self) -> dict[Path, Any]:
        """The current value of each dataset attribute that the sampler has set, by its path."""
        return dict(getattr(self.saved, "values", ()))

    def open(self) -> None:
        """Begin an epoch, by clearing the log of the sampler's changes to the dataset.

        On the first call, and on the first after `close`, also set the dataset's attributes to the
        values that the sampler last gave them.
        """
        self._changes.clear()
        for path, value in () if self._is_open else self.values.items():
            with contextlib.suppress(LookupError, TypeError):  # A branch may have other data.
                current = _get_at(self._dataset, path)
                self._save_original(path, current, _copy_if_small(current))
                can_refill = type(current) is type(value) and _is_small(current)
                _set_at(
                    self._dataset,
                    path,
                    value_state.restore_contents(current, value) if can_refill else value,
                )
        self._is_open = True

    def watch(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the sampler's batches, and record the dataset attributes that it sets for each."""
        self._scan()
        for number in count():
            namespaces = [namespace.copy() for _, namespace in self._namespaces]
            copies = [_copy_if_small(value) for _, value in self._small_values]
            batch = next(batches, _END)
            if changes := list(self._differences(namespaces, copies)):
                self._record(number, changes, copies)
            if batch is _END:
                return
            yield batch

    def assignments_for(self, batch: int) -> Assignments:
        """Return the attribute values that the dataset had just after the sampler yielded `batch`.

        Only the attributes that the sampler has changed since then are listed.
        """
        return [
            (change.path, change.before)
            for change in reversed(self._changes)
            if change.batch > batch
        ]

    def record_fork(self) -> None:
        """Record the sampler's changes to the dataset so far, which new worker processes inherit.

        `pickled_assignments` then need not send those values to the `DataLoader`'s processes.
        """
        self._values_at_fork = self.values

    def pickled_assignments(self, batch: int) -> bytes:
        """Pickle the dataset attributes to set in a `DataLoader` worker before it loads a batch.

        They are the attributes that the sampler changes, with their values from when it drew batch
        number `batch`. The worker process's copy of the dataset does not see those changes. Return
        empty bytes if there is nothing to set.
        """
        new = [(p, v) for p, v in self.values.items() if self._values_at_fork.get(p, _END) is not v]
        assignments = [*new, *self.assignments_for(batch)]
        return bytes(cloudpickle.dumps(assignments)) if assignments else b""

    def close(self) -> None:
        """Restore the dataset to its state before the sampler set anything."""
        while self._originals:
            path, (value, contents) = self._originals.popitem()
            with contextlib.suppress(LookupError, TypeError):  # Its parent may have been replaced.
                _set_at(
                    self._dataset,
                    path,
                    value if contents is value else value_state.restore_contents(value, contents),
                )
        self._is_open = False

    def reset(self) -> None:
        """Undo the sampler's changes to the dataset, and discard the values saved to redo them."""
        self.close()
        vars(self.saved).clear()

    def _scan(self) -> None:
        """Find the places inside the dataset that are to be watched for changes by the sampler.

        These are dicts, the attribute dicts of nested objects, and small lists and arrays.
        """
        objects = islice(walk_objects(self._dataset), _MAX_OBJECTS)
        namespaces = ((path, _namespace(value)) for path, value in objects if None not in path)
        self._namespaces = [
            (p, members)
            for p, members in namespaces
            if isinstance(members, dict) and len(members) <= 4 * MAX_FOLLOWED_ITEMS
        ]
        self._small_values = [
            ((*path, key), value)
            for path, namespace in self._namespaces
            for key, value in namespace.items()
            if _is_small(value)
        ]

    def _differences(self, namespaces: list[Any], copies: list[Any]) -> Iterator[tuple[Path, Any]]:
        """Yield the path and previous value of each dataset attribute that the sampler changed.

        The dataset is compared with copies taken before the sampler drew its latest batch.
        `namespaces` has the copies of its dicts and attribute dicts, and `copies` has the copies of
        its small lists and arrays. For a list or an array that was changed in place, the changed
        object itself is yielded.
        """
        for (path, current), before in zip(self._namespaces, namespaces, strict=True):
            if len(current) != len(before) or not all(map(is_, current.values(), before.values())):
                for key in before | current:
                    if current.get(key, _Absent) is not (old := before.get(key, _Absent)):
                        yield (*path, key), old
        for (path, value), contents in zip(self._small_values, copies, strict=True):
            if not _has_contents(value, contents):
                yield path, value

    def _record(self, batch: int, changes: Assignments, copies: list[Any]) -> None:
        """Log the dataset attributes that the sampler changed while it drew batch number `batch`.

        Log entries for batches more than `max_lookahead` earlier are dropped.
        """
        copy_by_id = {
            id(value): copy for (_, value), copy in zip(self._small_values, copies, strict=True)
        }
        values, needs_rescan, recorded = self.values, False, list[Path]()
        for path, old in sorted(changes, key=lambda change: len(change[0])):
            if any(_is_within(path, outer) for outer in recorded):
                continue
            recorded.append(path)
            before, new = copy_by_id.get(id(old), old), _get_at(self._dataset, path)
            self._save_original(path, old, before)
            self._changes.append(_Change(batch, path, before))
            values = {p: value for p, value in values.items() if not _is_within(p, path)}
            values[path] = _copy_if_small(new)
            needs_rescan |= not SCALARS.issuperset((type(old), type(new)))
        self.saved.values = tuple(values.items())
        while self._changes[0].batch < batch - self.max_lookahead:
            self._changes.popleft()
        if needs_rescan:
            self._scan()

    def _save_original(self, path: Path, value: Any, contents: Any) -> None:
        """Remember the original value of the dataset attribute at `path`, for `close` to restore.

        Nothing is stored if that attribute, or an object that contains it, is remembered already.
        """
        if not any(_is_within(path, outer) for outer in self._originals):
            self._originals[path] = value, contents


@contextlib.contextmanager
def apply_settings(dataset: Any, assignments: Assignments | bytes) -> Iterator[None]:
    """Set attributes of `dataset` inside the `with` block, and restore them afterwards.

    `assignments` holds `(attribute path, value)` pairs from `SamplerSideEffects`, perhaps pickled.
    """
    if isinstance(assignments, bytes):
        assignments = cloudpickle.loads(assignments) if assignments else ()
    undo = []
    try:
        for path, value in assignments:
            undo.append((path, _get_at(dataset, path)))
            _set_at(dataset, path, value)
        yield
    finally:
        for path, value in reversed(undo):
            _set_at(dataset, path, value)


def _namespace(value: Any) -> Any:
    """Return the attribute dict of `value`, or `value` itself if it is a plain dict or sequence.

    Either result can be indexed with the next name or index in an attribute path.
    """
    is_container = issubclass(type(value), dict | list | tuple | deque)
    return value if is_container and not attributes_of(value) else attributes_of(value)


def _parent_namespace(dataset: Any, path: Path) -> Any:
    """Return the container or attribute dict, inside `dataset`, that holds the value at `path`.

    `path` is a sequence of attribute names, keys and indices.
    """
    namespace = _namespace(dataset)
    for key in path[:-1]:
        namespace = _namespace(namespace[key])
    return namespace


def _get_at(dataset: Any, path: Path) -> Any:
    """Return the nested attribute or item of `dataset` at `path`, or `_Absent` if there is none."""
    namespace = _parent_namespace(dataset, path)
    # The namespace may not be a dict, so it may have no `get`.
    return namespace[path[-1]] if path[-1] in namespace else _Absent  # noqa: SIM401


def _set_at(dataset: Any, path: Path, value: Any) -> None:
    """Set the nested attribute or item of `dataset` at `path`. The value `_Absent` deletes it."""
    if value is not _Absent:
        _parent_namespace(dataset, path)[path[-1]] = value
    elif path[-1] in (namespace := _parent_namespace(dataset, path)):
        del namespace[path[-1]]


def _is_within(path: Path, outer: Path) -> bool:
    """Return whether the attribute path `path` equals `outer` or starts with it."""
    return path[: len(outer)] == outer


def _is_small(value: Any) -> bool:
    """Return whether `value` is a list, deque, array or tensor small enough to check per batch."""
    if type(value) is torch.Tensor:
        return (
            value.is_cpu and value.layout == torch.strided and value.numel() <= MAX_FOLLOWED_ITEMS
        )
    if type(value) is np.ndarray:
        return value.size <= MAX_FOLLOWED_ITEMS and not value.dtype.hasobject
    return type(value) in (list, deque) and len(value) <= MAX_FOLLOWED_ITEMS


def _copy_if_small(value: Any) -> Any:
    """Return a copy of a small mutable value's contents, and any other value as it is."""
    return value_state.copy_contents(value) if _is_small(value) else value


def _has_contents(value: Any, contents: Any) -> bool:
    """Return whether a small container or array still has the contents that were copied from it."""
    if isinstance(value, list | deque):
        return len(value) == len(contents) and all(map(is_, value, contents))
    return fingerprint(value) == fingerprint(contents)
