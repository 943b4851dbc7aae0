"""Saves, restores and rolls back `context().state`, a per-worker dict for the user's own values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from raytrainer.errors import ConfigError
from raytrainer.serialization import nested_state
from raytrainer.utils import validation

Values = dict[Any, Any]
# The keys are ranks. A rank whose state is empty has no entry.
WorkerStateEntries = dict[int, dict[str, Any]]

_NAME = "context().state"


class StateOwner(Protocol):
    """Describes the attributes that `WorkerState` needs of the object that `context()` returns.

    The user's code may change its `state` dict, or replace that dict with another.
    """

    state: Values
    rank: int
    world_size: int
    device: torch.device


class WorkerState:
    """Saves and restores one rank's `context().state`, a dict for the user's own values.

    If the world size is unchanged, each rank gets its own dict back. Otherwise every rank gets the
    dict that all ranks had in common (see `common_state`), or an empty dict if they differed.
    """

    def __init__(self, context: StateOwner, warn: Callable[[str, str], None]) -> None:
        self._context, self._warn = context, warn
        self._loaded: Values | None = None  # The loaded state, kept until `on_start` has run.
        # States loaded from another world size. They are saved again until training moves on.
        self._unclaimed: WorkerStateEntries = {}
        self._copy_error: ConfigError | None = None
        self.in_use = False  # Some rank has been seen to hold a state.

    @property
    def is_empty(self) -> bool:
        """Return whether this rank's `context().state` holds nothing."""
        return not self._context.state

    @property
    def is_irreplaceable(self) -> bool:
        """Return whether losing a worker would lose user values stored in `context().state`.

        That is so once any rank is known to use that dict, since each worker holds the only copy of
        its own.
        """
        return self.in_use or not self.is_empty

    def snapshot(self) -> Callable[[], None]:
        """Copy `context().state`, and return a function that puts the copy back.

        This never raises. If the dict cannot be copied, `check_storable` raises the error later.
        """
        if self._unclaimed:
            self._drop_unclaimed()
        try:
            before = copy_state(self._context.state)
        except ConfigError as error:
            self._copy_error = error
            return lambda: None
        return lambda: self._replace_contents(copy_state(before))

    def check_storable(self) -> None:
        """Raise if `snapshot()` has found a value in `context().state` that cannot be saved."""
        if self._copy_error is not None:
            raise self._copy_error

    def finish_start(self) -> None:
        """On resume, restore the saved `context().state` again, in case `on_start` has reset it."""
        if self._loaded is not None:
            self._replace_contents(self._loaded)
        self._loaded = None

    def state_dict(self) -> WorkerStateEntries:
        """Return this rank's `context().state` for saving, keyed by rank, or `{}` if it is empty.

        There is one exception. After a resume on another world size, the ranks' saved dicts may be
        unusable. Until training goes on, those saved dicts are returned instead, so that a
        checkpoint written in the meantime still has them.
        """
        if self._unclaimed or self.is_empty:
            return self._unclaimed
        data, tensors = nested_state.pack(self._context.state, _NAME)
        entry = {
            "workers": self._context.world_size,
            "values": nested_state.unpack(data, tensors),
            "on_device": [name for name, tensor in tensors.items() if not tensor.is_cpu],
        }
        return {self._context.rank: entry}

    def load_state_dict(self, entries: WorkerStateEntries) -> None:
        """Restore this rank's `context().state` from the saved states of all ranks."""
        fits = saved_world_size(entries) in (None, self._context.world_size)
        entry = entries.get(self._context.rank) if fits else None
        self.in_use, self._unclaimed = bool(entries), {} if fits else entries
        self._loaded = None if entry is None else self._load_entry(entry)
        if not fits and len(entries) == saved_world_size(entries):
            self._loaded = common_state(list(map(self._load_entry, entries.values())))
            self._unclaimed = {} if self._loaded else entries
        self._replace_contents(copy_state(self._loaded or {}))

    def _load_entry(self, entry: Mapping[str, Any]) -> Values:
        """Return a copy of one rank's saved `context().state`, with tensors on their old device."""
        data, tensors = nested_state.pack(entry["values"])
        on_device, device = set(entry["on_device"]), self._context.device
        placed = {
            n: t.to(device if n in on_device else "cpu", copy=True) for n, t in tensors.items()
        }
        return dict(nested_state.unpack(data, placed))

    def _replace_contents(self, values: Values) -> None:
        """Refill `context().state` in place, since a callback may hold a reference to the dict."""
        if not isinstance(self._context.state, dict):
            self._context.state = {}
        self._context.state.clear()
        self._context.state.update(values)

    def _drop_unclaimed(self) -> None:
        """Discard the `context().state` dicts saved at another world size, and warn the user."""
        saved_workers, self._unclaimed = saved_world_size(self._unclaimed), {}
        self._warn(
            f"The worker count has changed from {saved_workers} to {self._context.world_size}, "
            f"so every worker starts again with a new {_NAME}.",
            "worker state",
        )


def saved_world_size(entries: WorkerStateEntries) -> int | None:
    """Return the world size at which the ranks saved `context().state`, or None if none did."""
    return next((entry["workers"] for entry in entries.values()), None)


def common_state(states: Sequence[Values]) -> Values | None:
    """Return a copy of the ranks' `context().state` if it is equal on all ranks, or else None.

    `states` has each rank's dict. The dicts are equal if they hold only a step counter, say. The
    result is also None for a single rank, or if a dict holds a non-scalar tensor, because that
    tensor may have an entry for each of the rank's own samples.
    """
    if len(states) < 2:
        return None
    packed = [nested_state.pack(state, _NAME) for state in states]
    if any(tensor.ndim for _, tensors in packed for tensor in tensors.values()):
        return None
    first, *others = ((data, [t.item() for t in tensors.values()]) for data, tensors in packed)
    return copy_state(states[0]) if all(state == first for state in others) else None


def copy_state(values: Values) -> Values:
    """Copy a `context().state` dict as saving and loading would, with its tensors detached."""
    validation.check_instance(_NAME, values, dict, "a dict")
    if not values:
        return {}
    data, tensors = nested_state.pack(values, _NAME)
    return dict(
        nested_state.unpack(data, {name: tensor.clone() for name, tensor in tensors.items()})
    )
