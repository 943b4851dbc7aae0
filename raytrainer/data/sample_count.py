"""Infers how many samples a collated batch holds, and slices batches made by `default_collate`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from raytrainer.utils.pytree import SCALARS, tensors_in

Counts = dict[str, int]  # Candidate sample counts, keyed by the expression that gives each.

_GUESS = "1"  # The key of a count of one that nothing in the batch supports.


def rows_in(batch: Any) -> int | None:
    """Return the length of a collated batch's tensors, or None if it has none or they differ."""
    lengths = {tensor.shape[0] for tensor in tensors_in(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def count_samples(batch: Any) -> tuple[int, bool]:
    """Return the likeliest number of samples in a collated batch, and whether it is certain."""
    counts = possible_counts(batch)
    return next(iter(counts.values())), len(counts) == 1 and _GUESS not in counts


def lists_samples(batches: Sequence[Any]) -> bool:
    """Return whether each of `batches` is evidently a list with one item for each sample.

    A list could instead have one item for each field, such as `[images, labels]`. The evidence is
    that the lists differ in length, and that their items look like samples.
    """
    if not all(type(batch) is list for batch in batches):
        return False
    likeliest = [next(iter(possible_counts(batch))) for batch in batches[:1]]
    return len(set(map(len, batches))) > 1 and (
        likeliest == ["len(batch)"] or all(map(_are_alike, batches))
    )


def possible_counts(batch: Any) -> Counts:
    """Return each length in a collated batch that may be its number of samples, likeliest first."""
    if torch.is_tensor(batch) or type(batch) in SCALARS:
        return _array_counts(batch, "batch") or {"batch": 1}
    is_graph = not isinstance(batch, dict) and hasattr(batch, "edge_index")
    for name in () if isinstance(batch, dict) else ("num_graphs", "batch_size")[: 1 + is_graph]:
        if isinstance(count := getattr(batch, name, None), int):
            return {name: count}
    if type(batch) is list and (as_list := _as_list_of_samples(batch)):
        return as_list
    fields = _field_counts(batch, "batch", 3)
    if is_graph or not fields:  # A graph's lengths count nodes and edges.
        return {_GUESS: 1} | {name: n for field in fields for name, n in field.items()}
    votes = Counter(count for field in fields for count in set(field.values()))
    counts = {name: count for field in fields for name, count in field.items()}
    counts = dict(sorted(counts.items(), key=lambda pair: -votes[pair[1]]))
    shared = {name: count for name, count in counts.items() if votes[count] == len(fields)}
    if len(set(shared.values())) == 1 and any(len(field) == 1 for field in fields):
        return dict([next(iter(shared.items()))])
    return shared or counts


def _field_counts(value: Any, path: str, depth: int) -> list[Counts]:
    """Return, for each field of a batch or nested `value`, the lengths that may be the batch size.

    Fields without such a length are left out.
    """
    if counts := _array_counts(value, path):
        return [counts]
    if isinstance(value, list | tuple):
        items: list[tuple[Any, Any]] = list(enumerate(value))
    elif isinstance(value, Mapping):
        items = list(value.items())
    elif dataclasses.is_dataclass(type(value)):
        items = [(member.name, getattr(value, member.name)) for member in dataclasses.fields(value)]
    else:
        attributes = getattr(value, "__dict__", None)
        items, depth = list(attributes.items()) if type(attributes) is dict else [], depth - 1
    fields, list_counts = [], []
    for key, item in items if depth else ():
        item_path = f"{path}[{key!r}]"
        if type(item) not in (list, tuple) or not item:
            fields += _field_counts(item, item_path, depth)
        elif not tensors_in(item):
            list_counts.append({f"len({item_path})": len(item)})
        else:
            fields += _sequence_counts(item, item_path, depth)
    # A list of names or of numbers may describe the batch as a whole. It counts if it agrees.
    lengths = {count for field in fields for count in field.values()}
    return fields + [field for field in list_counts if not fields or lengths & set(field.values())]


def _array_counts(value: Any, path: str) -> Counts:
    """Return `{"len(path)": length}` for a tensor or array in a batch, or `{}` for other values.

    The length is a candidate for the batch's number of samples.
    """
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return {f"len({path})": value.shape[0]} if is_array and value.ndim else {}


def _sequence_counts(items: Any, path: str, depth: int) -> list[Counts]:
    """Return the lengths that may be the batch size, for a batch field that is a list of tensors.

    The field may also be a tuple. Either each item is one sample, or each item holds all samples,
    as with several augmented views.
    """
    by_length, rows = {f"len({path})": len(items)}, rows_in(items)
    if not _are_alike(items):
        return _field_counts(items, path, depth)
    if rows is None:
        return [by_length]
    by_rows = {f"len({path}[0])": rows}
    are_views = getattr(items[0], "ndim", 0) > 3
    return [by_rows | by_length if are_views else by_length | by_rows]


def _as_list_of_samples(batch: list[Any]) -> Counts:
    """Return candidates for the number of samples in a batch that is a plain list.

    The list may have one item per sample or, as from `default_collate`, one item per field, such as
    images and labels. The result maps expressions such as `"len(batch)"` to their values, likeliest
    first. It is `{}` if the items are evidently fields.
    """
    by_length, first = {"len(batch)": len(batch)}, batch[0] if batch else None
    if not tensors_in(batch, 0):
        return {} if batch and _are_columns(batch) else by_length
    if not _are_alike(batch) or (isinstance(first, list | tuple) and _are_alike(first)):
        return {}
    if (rows := rows_in(batch)) is None:  # Sequences, or fields that have time first.
        shapes = {tensor.shape[1:] for tensor in tensors_in(batch)}
        return (
            by_length | {_GUESS: 1}
            if len(shapes) <= 1 or len(batch) > 3 or _is_image(first)
            else {}
        )
    by_rows = {"len(batch[0])": rows}
    if len({tensor.shape[1:] for tensor in tensors_in(batch)}) > 1 and torch.is_tensor(first):
        return by_length | by_rows if _is_image(first) else by_rows
    return by_length | by_rows if _is_image(first) or len(batch) > 3 else by_rows | by_length


def _is_image(value: Any) -> bool:
    """Return whether `value` has the shape of one image with one or three channels."""
    return getattr(value, "ndim", 0) == 3 and value.shape[0] in (1, 3)


def _are_columns(batch: list[Any]) -> bool:
    """Return whether `batch` is a list of tuples of strings, one tuple for each field of a sample.

    That is what `default_collate` makes of samples that hold only strings.
    """
    return all(type(column) is tuple and _are_texts(column, len(batch[0])) for column in batch)


def _are_alike(items: Any) -> bool:
    """Return whether the items have one structure, with tensors alike in dtype and `ndim`."""

    def structure(item: Any) -> Any:
        tensors = tensors_in(item, scalars=True)
        keys = list(item) if isinstance(item, Mapping) else None
        return type(item), keys, [(tensor.dtype, tensor.ndim) for tensor in tensors]

    return all(structure(item) == structure(items[0]) for item in items[1:])


def slice_batch(batch: Any, start: int, stop: int, rows: int) -> Any:
    """Return samples `start` to `stop` of a batch of `rows` samples in `default_collate`'s form."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch[start:stop]
    if isinstance(batch, list | tuple):
        if _are_texts(batch, rows):
            return batch[start:stop]
        items = [slice_batch(item, start, stop, rows) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return {key: slice_batch(item, start, stop, rows) for key, item in batch.items()}


def is_stacked(batch: Any, rows: int) -> bool:
    """Return whether `batch` has exactly the form that `default_collate` gives `rows` samples."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        if batch.shape[:1] != (rows,) or getattr(batch, "layout", torch.strided) != torch.strided:
            return False
        strides = batch.stride() if torch.is_tensor(batch) else batch.strides
        # A larger stride later on means a transposed array, whose first dimension only happens to
        # match.
        return all(s <= strides[0] or n == 1 for s, n in zip(strides, batch.shape, strict=True))
    if isinstance(batch, list | tuple):
        return _are_texts(batch, rows) or all(is_stacked(item, rows) for item in batch)
    return type(batch) is dict and all(is_stacked(item, rows) for item in batch.values())


def _are_texts(batch: list[Any] | tuple[Any, ...], rows: int) -> bool:
    """Return whether `batch` holds exactly `rows` strings or byte strings."""
    return len(batch) == rows and all(isinstance(item, str | bytes) for item in batch)
