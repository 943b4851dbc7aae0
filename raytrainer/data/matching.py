"""Finds the samples in a collated batch, by comparing it with each sample collated alone."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrainer.data.nested import SCALARS, leaves

_DEPTH = 3  # Of objects within objects, whose attributes are compared.
_SEARCHED = 256  # Values of each sample that a search compares. Its result is verified in full.


class CollatedField(NamedTuple):
    """One array of a batch, and the same array of each sample that was collated alone."""

    batch: np.ndarray
    singles: list[np.ndarray]

    def blocks(self) -> list[np.ndarray] | None:
        """Return each sample's part of the array, if it holds them one after the other."""
        for axis in range(self.batch.ndim):
            sizes = [single.shape[axis] for single in self.singles]
            if sum(sizes) == self.batch.shape[axis]:
                blocks = np.split(self.batch, np.cumsum(sizes)[:-1], axis)
                for left in (False, True):
                    pairs = zip(blocks, self.singles, strict=True)
                    if all(_is_padded(block, single, left) for block, single in pairs):
                        return blocks
        return None

    def matches(self) -> np.ndarray | None:
        """Return whether sample `i` could be row `j`, if each row could be some sample."""
        for axis in range(min(self.batch.ndim, 2)):
            if all(single.shape[axis] == 1 for single in self.singles):
                rows = np.moveaxis(self.batch, axis, 0)
                alone = [np.moveaxis(single, axis, 0) for single in self.singles]
                for left in (False, True):
                    found = np.stack([_rows_like(rows, single, left) for single in alone])
                    if found.size and found.any(0).all():
                        return found
        return None


def fields_of(batch: Any, singles: Sequence[Any], depth: int = _DEPTH) -> Iterator[CollatedField]:
    """Yield the arrays that all have. A list with an item for each sample counts as one."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        whole, *arrays = map(_array, (batch, *singles))
        alike = [a for a in arrays if a is not None and whole is not None and a.ndim == whole.ndim]
        if whole is not None and whole.ndim and len(alike) == len(arrays):
            yield CollatedField(whole, alike)
    elif isinstance(batch, Mapping):
        for key in batch:
            if all(isinstance(single, Mapping) and key in single for single in singles):
                yield from fields_of(batch[key], [single[key] for single in singles], depth)
    elif isinstance(batch, list | tuple):
        if not all(isinstance(single, list | tuple) for single in singles):
            return
        if all(len(single) == len(batch) for single in singles):
            for item, *alone in zip(batch, *singles, strict=True):
                yield from fields_of(item, alone, depth)
        else:
            yield CollatedField(_digests(batch), list(map(_digests, singles)))
    elif depth and all(hasattr(each, "__dict__") for each in (batch, *singles)):
        yield from fields_of(vars(batch), list(map(vars, singles)), depth - 1)


def is_in_order(batch: Any, singles: Sequence[Any]) -> bool:
    """Return whether the batch is shown to hold just these samples, in this order."""
    evidence = []
    for field in fields_of(batch, singles):
        if (blocks := field.blocks()) is not None:
            evidence.append(blocks)
        elif _shows_another_order(field):
            return False
    # Samples that no array tells apart could have changed places, unless they are the same.
    groups: dict[int, list[Any]] = {}
    for number, single in enumerate(singles):
        groups.setdefault(digest([blocks[number] for blocks in evidence]), []).append(single)
    return bool(evidence) and all(
        len(group) == 1 or len(set(map(digest, group))) == 1 for group in groups.values()
    )


def find_order(batch: Any, singles: Sequence[Any]) -> list[int] | None:
    """Return the sample that each row seems to be, if each seems to be a different one."""
    fields = list(fields_of(batch, singles))
    found = [each for each in map(CollatedField.matches, fields) if each is not None]
    if not found or len({each.shape for each in found}) > 1:
        return None
    possible, order = np.logical_and.reduce(found), []
    # A short sample also matches the row of a longer one that begins with it.
    sizes = np.sum([[single.size for single in field.singles] for field in fields], 0)
    for row in range(possible.shape[1]):
        if not (candidates := np.flatnonzero(possible[:, row])).size:
            return None
        order.append(int(candidates[sizes[candidates].argmax()]))
        possible[order[-1]] = False
    return order


def keeps_values(batch: Any, singles: Sequence[Any]) -> bool:
    """Return whether each sample's floating-point values are also in the batch."""
    floats = (field for field in fields_of(batch, singles) if field.batch.dtype.kind == "f")
    return all(
        np.isin(values[~np.isnan(values)], field.batch).all()
        for field in floats
        for values in [np.concatenate([single.ravel()[:_SEARCHED] for single in field.singles])]
    )


def digest(value: Any, depth: int = _DEPTH) -> int:
    """Hash a value. An object that cannot be looked into is equal only to itself."""
    found = hashlib.blake2b(digest_size=7)
    for leaf in leaves(value):
        if (array := _array(leaf)) is not None:
            found.update(repr(array.shape).encode() + array.tobytes())
        elif type(leaf) in SCALARS or isinstance(leaf, np.generic):
            found.update(ascii(leaf).encode() + b",")
        elif depth and not callable(leaf) and _has_arrays(leaf):
            found.update(b"%d," % digest(vars(leaf), depth - 1))
        else:
            found.update(b"%d," % id(leaf))
    return int.from_bytes(found.digest())


def _has_arrays(value: Any) -> bool:
    attributes = None if torch.is_tensor(value) else getattr(value, "__dict__", None)
    return any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves(attributes))


def _digests(items: Sequence[Any]) -> np.ndarray:
    return np.array(list(map(digest, items)), np.int64)


def _array(value: Any) -> np.ndarray | None:
    if isinstance(value, np.ndarray):
        return _digests(list(value.flat)).reshape(value.shape) if value.dtype.hasobject else value
    if not torch.is_tensor(value) or value.layout != torch.strided or value.is_nested:
        return None
    narrow = value.is_floating_point() and value.itemsize < 4  # NumPy lacks most of those.
    return (value.float() if narrow else value).numpy(force=True)


def _shows_another_order(field: CollatedField) -> bool:
    """Return whether an array that is not in the samples' order holds them in another."""
    found = field.matches()
    return found is not None and bool(found.shape[1] < len(found) or found.any(1).all())


def _corner(shape: Sequence[int], padded: Sequence[int], left: bool) -> tuple[slice, ...]:
    pairs = zip(shape, padded, strict=True)
    return tuple(slice(outer - inner, outer) if left else slice(inner) for inner, outer in pairs)


def _equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    same: np.ndarray = first == second
    return same | (np.isnan(first) & np.isnan(second)) if _are_floats(first, second) else same


def _are_floats(*arrays: np.ndarray) -> bool:
    return all(array.dtype.kind == "f" for array in arrays)


def _is_padded(block: np.ndarray, single: np.ndarray, left: bool) -> bool:
    corner = block[_corner(single.shape, block.shape, left)]
    return corner.shape == single.shape and bool(_equal(corner, single).all())


def _rows_like(rows: np.ndarray, single: np.ndarray, left: bool) -> np.ndarray:
    corner = rows[(slice(None), *_corner(single.shape[1:], rows.shape[1:], left))]
    if corner.shape[1:] != single.shape[1:]:
        return np.zeros(len(rows), bool)
    if single.size > _SEARCHED:
        spread = np.linspace(0, single.size - 1, _SEARCHED).astype(int)
        places: Any = (slice(None), *np.unravel_index(spread, single.shape[1:]))
        corner, single = corner[places], single[places]
    return np.asarray(_equal(corner, single).all(tuple(range(1, corner.ndim))))
