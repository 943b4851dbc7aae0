"""Finds by experiment which samples a `collate_fn` has put into a batch, and in which order.

Finds the samples in a collated batch, by comparing it with each sample collated alone.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrainer.data.sample_count import rows_in
from raytrainer.errors import ConfigError
from raytrainer.utils.pytree import SCALARS, copied, leaves, tensors_in

_DEPTH = 3  # Of objects within objects, whose attributes are compared.
_SEARCHED = 256  # Values of each sample that a search compares. Its result is verified in full.
_DEPENDENT = (
    "predict cannot tell which sample each row of a batch belongs to: the collate_fn does not "
    "show their order, and it treats a sample differently when it is alone. Have it give one row "
    "for each sample, in their order, or set micro_batch_size=1 to predict each alone."
)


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


@dataclass(frozen=True)
class SampleOrigins:
    """The samples of a microbatch, as positions among the `loaded` ones that were collated.

    Attributes:
        order: The samples that the batch holds, in its order.
        expansions: For each array that has several rows for a sample, how many each one has.
        alone: If the batch's order is unknown, each sample of `order` as a batch of its own.
        single: One sample as a batch of its own, if the experiment has made one.
        keys: What the sampler gave for each loaded sample, if the data has a sampler.
    """

    loaded: int
    order: Sequence[int]
    expansions: Sequence[Sequence[int]] = ()
    alone: Sequence[Any] = ()
    single: Any = None
    keys: Sequence[Any] | None = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def unchanged(cls, count: int) -> SampleOrigins:
        return cls(count, range(count))

    def of_rows(self, rows: int) -> np.ndarray | None:
        """Return the sample of each of a step's `rows` predictions, if that many have a meaning."""
        if rows == len(self.order):
            return np.asarray(self.order, np.int64)
        if len(fitting := {tuple(each) for each in self.expansions if sum(each) == rows}) == 1:
            return np.repeat(self.order, fitting.pop())
        # The step may have filled in the samples that were dropped.
        return np.arange(rows) if rows == self.loaded and self._is_sorted and not fitting else None

    @property
    def _is_sorted(self) -> bool:
        return list(self.order) == sorted(self.order)


def traced(
    collate: Callable[[Any], Any], samples: list[Any], batch: Any
) -> tuple[Any, SampleOrigins]:
    """Return the batch to predict and its origins. `collate` has made `batch` of such samples.

    This collates each sample once more. If the batch is in another order, the samples are collated
    again in that order. Then it does not matter whether the step undoes the `collate_fn`'s sorting.
    """

    def collated(positions: Sequence[int]) -> Any:
        with contextlib.suppress(Exception):
            return collate(copied([samples[position] for position in positions]))
        return None

    count = len(samples)
    if _is_empty(batch):
        return None, SampleOrigins(count, ())
    singles = [batch] if count == 1 else [collated([position]) for position in range(count)]
    kept = [position for position in range(count) if not _is_empty(singles[position])]

    def known(batch: Any, order: Sequence[int]) -> tuple[Any, SampleOrigins]:
        alone = [singles[position] for position in order]
        return batch, SampleOrigins(count, order, _expansions(batch, alone), single=alone[0])

    alone = [singles[position] for position in kept]
    if count == 1 or (kept and is_in_order(batch, alone)):
        return known(batch, kept)
    if len(kept) == 1 and digest(batch) == digest(alone[0]):
        return known(batch, kept)
    found = find_order(batch, alone) if kept else None
    order = kept if found is None else [kept[number] for number in found]
    if order != kept:
        again = collated(order)
        if is_in_order(again, [singles[position] for position in order]):
            return known(again, order)
    elif rows_in(batch) == count and _is_rotation(collated([*range(1, count), 0]), batch):
        return batch, SampleOrigins.unchanged(count)
    order = sorted(order)
    alone = [singles[position] for position in order]
    if not order or (
        len(order) < count and found is None and not _same_shapes(collated(order), batch)
    ):
        raise ConfigError(_DEPENDENT)
    if not keeps_values(batch, alone):
        is_random = digest(collated(order)) != digest(collated(order))
        if not is_random:
            raise ConfigError(_DEPENDENT)
    return batch, SampleOrigins(count, order, alone=alone, single=alone[0])


def _is_empty(batch: Any) -> bool:
    """Return whether a batch holds no sample, as after its `collate_fn` has dropped them all."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch.ndim > 0 and not getattr(batch, "is_nested", False) and not len(batch)
    if isinstance(batch, list | tuple | Mapping):
        return all(map(_is_empty, leaves(batch)))
    return batch is None


def _expansions(batch: Any, singles: Sequence[Any]) -> list[list[int]]:
    fields = list(fields_of(batch, singles))
    sizes = [[len(single) for single in each.singles] for each in fields]
    pairs = zip(sizes, fields, strict=True)
    return [own for own, each in pairs if sum(own) == len(each.batch) != len(singles)]


def _same_shapes(first: Any, second: Any) -> bool:
    shapes = [[tuple(array.shape) for array in tensors_in(batch)] for batch in (first, second)]
    return first is not None and shapes[0] == shapes[1]


def _is_rotation(rotated: Any, batch: Any) -> bool:
    """Return whether moving the first sample to the end has moved the first row there.

    This shows the order where a row depends on the other samples, as by a normalization.
    """
    fields = list(fields_of(batch, [rotated])) if _same_shapes(rotated, batch) else []
    return any(not (each.batch == each.batch[0]).all() for each in fields) and all(
        np.allclose(np.roll(each.batch, -1, 0), each.singles[0], 1e-4, 1e-6, equal_nan=True)
        if each.batch.dtype.kind == "f"
        else np.array_equal(np.roll(each.batch, -1, 0), each.singles[0])
        for each in fields
    )
