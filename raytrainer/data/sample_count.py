"""The samples in a batch that is collated already."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from raytrainer.utils.pytree import SCALARS, tensors_in

Counts = dict[str, int]  # Lengths, each under the expression that gives it.

_GUESS = "1"


def rows_in(batch: Any) -> int | None:
    """The length of a collated batch's tensors, if it has any and they all agree."""
    lengths = {tensor.shape[0] for tensor in tensors_in(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def count_samples(batch: Any) -> tuple[int, bool]:
    """How many samples a collated batch seems to hold, and whether that is beyond doubt."""
    counts = possible_counts(batch)
    return next(iter(counts.values())), len(counts) == 1 and _GUESS not in counts


def lists_samples(batches: Sequence[Any]) -> bool:
    """Whether these batches are shown to be lists of samples, rather than lists of fields."""
    if not all(type(batch) is list for batch in batches):
        return False
    likeliest = [next(iter(possible_counts(batch))) for batch in batches[:1]]
    return len(set(map(len, batches))) > 1 and (
        likeliest == ["len(batch)"] or all(map(_are_alike, batches))
    )


def possible_counts(batch: Any) -> Counts:
    """Return each length in a collated batch that may be its number of samples, likeliest first."""
    if torch.is_tensor(batch) or type(batch) in SCALARS:
        return _counts(batch, "batch") or {"batch": 1}
    is_graph = not isinstance(batch, dict) and hasattr(batch, "edge_index")
    for name in () if isinstance(batch, dict) else ("num_graphs", "batch_size")[: 1 + is_graph]:
        if isinstance(count := getattr(batch, name, None), int):
            return {name: count}
    if type(batch) is list and (as_list := _as_list_of_samples(batch)):
        return as_list
    fields = _fields(batch, "batch", 3)
    if is_graph or not fields:  # A graph's lengths count nodes and edges.
        return {_GUESS: 1} | {name: n for field in fields for name, n in field.items()}
    votes = Counter(count for field in fields for count in set(field.values()))
    counts = {name: count for field in fields for name, count in field.items()}
    counts = dict(sorted(counts.items(), key=lambda pair: -votes[pair[1]]))
    shared = {name: count for name, count in counts.items() if votes[count] == len(fields)}
    if len(set(shared.values())) == 1 and any(len(field) == 1 for field in fields):
        return dict([next(iter(shared.items()))])
    return shared or counts


def _fields(value: Any, path: str, depth: int) -> list[Counts]:
    """Return the possible counts of each field that has any."""
    if counts := _counts(value, path):
        return [counts]
    if isinstance(value, list | tuple):
        items: list[tuple[Any, Any]] = list(enumerate(value))
    elif isinstance(value, Mapping):
        items = list(value.items())
    elif dataclasses.is_dataclass(type(value)):
        items = [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    else:
        attributes = getattr(value, "__dict__", None)
        items, depth = list(attributes.items()) if type(attributes) is dict else [], depth - 1
    found, plain = [], []
    for key, item in items if depth else ():
        place = f"{path}[{key!r}]"
        if type(item) not in (list, tuple) or not item:
            found += _fields(item, place, depth)
        elif not tensors_in(item):
            plain.append({f"len({place})": len(item)})
        else:
            found += _of_sequence(item, place, depth)
    # A list of names or of numbers may describe the batch as a whole. It counts if it agrees.
    lengths = {count for field in found for count in field.values()}
    return found + [field for field in plain if not found or lengths & set(field.values())]


def _counts(value: Any, path: str) -> Counts:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return {f"len({path})": value.shape[0]} if is_array and value.ndim else {}


def _of_sequence(items: Any, path: str, depth: int) -> list[Counts]:
    """Its items are either samples, or fields that each hold all samples, such as several views."""
    length, rows = {f"len({path})": len(items)}, rows_in(items)
    if not _are_alike(items):
        return _fields(items, path, depth)
    if rows is None:
        return [length]
    each = {f"len({path}[0])": rows}
    are_views = getattr(items[0], "ndim", 0) > 3
    return [each | length if are_views else length | each]


def _as_list_of_samples(batch: list[Any]) -> Counts:
    """Return the counts of a list that could hold samples. `default_collate` gives lists too."""
    length, first = {"len(batch)": len(batch)}, batch[0] if batch else None
    if not tensors_in(batch, 0):
        return {} if batch and _are_columns(batch) else length
    if not _are_alike(batch) or (isinstance(first, list | tuple) and _are_alike(first)):
        return {}
    if (rows := rows_in(batch)) is None:  # Sequences, or fields that have time first.
        shapes = {tensor.shape[1:] for tensor in tensors_in(batch)}
        return (
            length | {_GUESS: 1} if len(shapes) <= 1 or len(batch) > 3 or _is_image(first) else {}
        )
    each = {"len(batch[0])": rows}
    if len({tensor.shape[1:] for tensor in tensors_in(batch)}) > 1 and torch.is_tensor(first):
        return length | each if _is_image(first) else each
    return length | each if _is_image(first) or len(batch) > 3 else each | length


def _is_image(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 3 and value.shape[0] in (1, 3)


def _are_columns(batch: list[Any]) -> bool:
    """Whether it is what `default_collate` makes of samples that hold only texts."""
    return all(type(column) is tuple and _are_texts(column, len(batch[0])) for column in batch)


def _are_alike(items: Any) -> bool:
    """Whether they have one structure, with tensors of the same types and dimensions."""

    def form(item: Any) -> Any:
        tensors = tensors_in(item, scalars=True)
        keys = list(item) if isinstance(item, Mapping) else None
        return type(item), keys, [(tensor.dtype, tensor.ndim) for tensor in tensors]

    return all(form(item) == form(items[0]) for item in items[1:])


def sliced(batch: Any, start: int, stop: int, rows: int) -> Any:
    """Samples `start` to `stop` of a batch that `is_stacked`."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch[start:stop]
    if isinstance(batch, list | tuple):
        if _are_texts(batch, rows):
            return batch[start:stop]
        items = [sliced(item, start, stop, rows) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return {key: sliced(item, start, stop, rows) for key, item in batch.items()}


def is_stacked(batch: Any, rows: int) -> bool:
    """Whether it has the form that `default_collate` gives `rows` samples, and nothing else."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        if batch.shape[:1] != (rows,) or getattr(batch, "layout", torch.strided) != torch.strided:
            return False
        strides = batch.stride() if torch.is_tensor(batch) else batch.strides
        # Else it has been transposed, and its first dimension only happens to be as long.
        return all(s <= strides[0] or n == 1 for s, n in zip(strides, batch.shape, strict=True))
    if isinstance(batch, list | tuple):
        return _are_texts(batch, rows) or all(is_stacked(item, rows) for item in batch)
    return type(batch) is dict and all(is_stacked(item, rows) for item in batch.values())


def _are_texts(batch: list[Any] | tuple[Any, ...], rows: int) -> bool:
    return len(batch) == rows and all(isinstance(item, str | bytes) for item in batch)
