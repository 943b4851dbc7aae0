"""Finds by experiment which samples a `collate_fn` put into a batch, and in which order.

The batch is compared with its singles: each of its samples, collated alone.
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
from raytrainer.utils.pytree import SCALARS, copy_batch, leaves, tensors_in

_MAX_DEPTH = 3  # How deeply the attributes of nested objects are compared.
# Values of each sample that a search compares. Its result is verified in full.
_SEARCHED_VALUES = 256
_UNKNOWN_ORDER_MESSAGE = (
    "predict cannot tell which sample each row of a batch belongs to: the collate_fn does not "
    "show their order, and it treats a sample differently when it is alone. Have it give one row "
    "for each sample, in their order, or set micro_batch_size=1 to predict each alone."
)


class CollatedField(NamedTuple):
    """Holds one field of a collated batch, and the same field of each sample when collated alone.

    Comparing these arrays shows which samples the batch holds, and in which order.
    """

    batch: np.ndarray
    singles: list[np.ndarray]

    def blocks(self) -> list[np.ndarray] | None:
        """Split the batch's array into one piece per sample.

        Return None unless the array is the concatenation of the samples' own arrays, in order,
        apart from padding.
        """
        for axis in range(self.batch.ndim):
            sizes = [single.shape[axis] for single in self.singles]
            if sum(sizes) == self.batch.shape[axis]:
                blocks = np.split(self.batch, np.cumsum(sizes)[:-1], axis)
                for pad_left in (False, True):
                    pairs = zip(blocks, self.singles, strict=True)
                    if all(_is_padded(block, single, pad_left) for block, single in pairs):
                        return blocks
        return None

    def matches(self) -> np.ndarray | None:
        """Return a boolean matrix whose `[i, j]` says if sample `i` matches row `j` of the batch.

        Return None if some row matches no sample.
        """
        for axis in range(min(self.batch.ndim, 2)):
            if all(single.shape[axis] == 1 for single in self.singles):
                rows = np.moveaxis(self.batch, axis, 0)
                alone = [np.moveaxis(single, axis, 0) for single in self.singles]
                for pad_left in (False, True):
                    matrix = np.stack([_matching_rows(rows, single, pad_left) for single in alone])
                    if matrix.size and matrix.any(0).all():
                        return matrix
        return None


def fields_of(
    batch: Any, singles: Sequence[Any], depth: int = _MAX_DEPTH
) -> Iterator[CollatedField]:
    """Yield a `CollatedField` for each array in `batch`, to compare it with individual samples.

    `singles` holds each sample collated alone. A `CollatedField` pairs the batch's array with the
    corresponding array from each of `singles`. A list with one item for each sample counts as an
    array.
    """
    if isinstance(batch, torch.Tensor | np.ndarray):
        batch_array, *arrays = map(_as_array, (batch, *singles))
        alike = [
            a
            for a in arrays
            if a is not None and batch_array is not None and a.ndim == batch_array.ndim
        ]
        if batch_array is not None and batch_array.ndim and len(alike) == len(arrays):
            yield CollatedField(batch_array, alike)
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
    elif depth and all(hasattr(value, "__dict__") for value in (batch, *singles)):
        yield from fields_of(vars(batch), list(map(vars, singles)), depth - 1)


def is_in_order(batch: Any, singles: Sequence[Any]) -> bool:
    """Return whether `batch` is shown to hold exactly the given samples, in their order.

    `singles` holds each sample collated alone.
    """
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
    """Return, for each row of `batch`, the index of the sample it came from, or None if unclear.

    `singles` holds each sample collated alone. No two rows may match the same sample.
    """
    fields = list(fields_of(batch, singles))
    matrices = [matrix for matrix in map(CollatedField.matches, fields) if matrix is not None]
    if not matrices or len({matrix.shape for matrix in matrices}) > 1:
        return None
    possible, order = np.logical_and.reduce(matrices), []
    # A short sample also matches the row of a longer one that begins with it.
    sizes = np.sum([[single.size for single in field.singles] for field in fields], 0)
    for row in range(possible.shape[1]):
        if not (candidates := np.flatnonzero(possible[:, row])).size:
            return None
        order.append(int(candidates[sizes[candidates].argmax()]))
        possible[order[-1]] = False
    return order


def keeps_values(batch: Any, singles: Sequence[Any]) -> bool:
    """Return whether collating the samples together left their floating-point values unchanged.

    `singles` holds each sample collated alone. The floats in each of them must also occur in the
    same field of `batch`, in any position.
    """
    floats = (field for field in fields_of(batch, singles) if field.batch.dtype.kind == "f")
    return all(
        np.isin(values[~np.isnan(values)], field.batch).all()
        for field in floats
        for values in [
            np.concatenate([single.ravel()[:_SEARCHED_VALUES] for single in field.singles])
        ]
    )


def digest(value: Any, depth: int = _MAX_DEPTH) -> int:
    """Hash a value by its contents, or by its identity if it cannot be inspected."""
    hasher = hashlib.blake2b(digest_size=7)
    for leaf in leaves(value):
        if (array := _as_array(leaf)) is not None:
            hasher.update(repr(array.shape).encode() + array.tobytes())
        elif type(leaf) in SCALARS or isinstance(leaf, np.generic):
            hasher.update(ascii(leaf).encode() + b",")
        elif depth and not callable(leaf) and _has_arrays(leaf):
            hasher.update(b"%d," % digest(vars(leaf), depth - 1))
        else:
            hasher.update(b"%d," % id(leaf))
    return int.from_bytes(hasher.digest())


def _has_arrays(value: Any) -> bool:
    """Return whether an object holds a tensor or an array among its attributes."""
    attributes = None if torch.is_tensor(value) else getattr(value, "__dict__", None)
    return any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves(attributes))


def _digests(items: Sequence[Any]) -> np.ndarray:
    """Return an array with the digest of each item."""
    return np.array(list(map(digest, items)), np.int64)


def _as_array(value: Any) -> np.ndarray | None:
    """Convert a dense tensor or an array to a NumPy array. Return None for any other value.

    An array of Python objects becomes an array of their digests, so that `==` can compare it.
    """
    if isinstance(value, np.ndarray):
        return _digests(list(value.flat)).reshape(value.shape) if value.dtype.hasobject else value
    if not torch.is_tensor(value) or value.layout != torch.strided or value.is_nested:
        return None
    # NumPy lacks most low-precision dtypes.
    is_low_precision = value.is_floating_point() and value.itemsize < 4
    return (value.float() if is_low_precision else value).numpy(force=True)


def _shows_another_order(field: CollatedField) -> bool:
    """Return whether a batch field's rows show that collating reordered or dropped samples."""
    matrix = field.matches()
    return matrix is not None and bool(matrix.shape[1] < len(matrix) or matrix.any(1).all())


def _unpadded_region(
    shape: Sequence[int], padded: Sequence[int], pad_left: bool
) -> tuple[slice, ...]:
    """Return the slices that cut an array of shape `padded` back to its unpadded `shape`."""
    pairs = zip(shape, padded, strict=True)
    return tuple(
        slice(outer - inner, outer) if pad_left else slice(inner) for inner, outer in pairs
    )


def _equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare two arrays element by element, counting NaN as equal to NaN."""
    same: np.ndarray = first == second
    return same | (np.isnan(first) & np.isnan(second)) if _are_floats(first, second) else same


def _are_floats(*arrays: np.ndarray) -> bool:
    """Return whether all arrays have a floating-point dtype."""
    return all(array.dtype.kind == "f" for array in arrays)


def _is_padded(block: np.ndarray, single: np.ndarray, pad_left: bool) -> bool:
    """Return whether the array `block` equals the array `single` plus padding on the given side."""
    region = block[_unpadded_region(single.shape, block.shape, pad_left)]
    return region.shape == single.shape and bool(_equal(region, single).all())


def _matching_rows(rows: np.ndarray, single: np.ndarray, pad_left: bool) -> np.ndarray:
    """Return a mask of the `rows` that equal one sample's array, `single`, apart from padding.

    At most `_SEARCHED_VALUES` values are compared.
    """
    region = rows[(slice(None), *_unpadded_region(single.shape[1:], rows.shape[1:], pad_left))]
    if region.shape[1:] != single.shape[1:]:
        return np.zeros(len(rows), bool)
    if single.size > _SEARCHED_VALUES:
        spread = np.linspace(0, single.size - 1, _SEARCHED_VALUES).astype(int)
        positions: Any = (slice(None), *np.unravel_index(spread, single.shape[1:]))
        region, single = region[positions], single[positions]
    return np.asarray(_equal(region, single).all(tuple(range(1, region.ndim))))


@dataclass(frozen=True)
class SampleOrigins:
    """Records which samples a `collate_fn` kept in a microbatch, as positions in its input list.

    Attributes:
        loaded: The number of samples that were passed to the `collate_fn`.
        order: The input position of each sample that the batch holds, in the batch's order.
        expansions: For each array in the batch that does not have one row per sample, the number
            of rows that each sample has in that array.
        alone: If the batch's order is unknown, each sample of `order` as a batch of its own.
        single: One sample as a batch of its own, if `trace_origins` has collated one.
        keys: The sampler's index for each loaded sample, if the data has a sampler.
    """

    loaded: int
    order: Sequence[int]
    expansions: Sequence[Sequence[int]] = ()
    alone: Sequence[Any] = ()
    single: Any = None
    keys: Sequence[Any] | None = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def unchanged(cls, count: int) -> SampleOrigins:
        """Return the `SampleOrigins` for a `collate_fn` that kept all `count` samples, in order."""
        return cls(count, range(count))

    def samples_for_rows(self, rows: int) -> np.ndarray | None:
        """Return which sample each of `rows` prediction rows belongs to, or None if unclear.

        A sample is given by its position in the list that was passed to the `collate_fn`.
        """
        if rows == len(self.order):
            return np.asarray(self.order, np.int64)
        matching = {tuple(expansion) for expansion in self.expansions if sum(expansion) == rows}
        if len(matching) == 1:
            return np.repeat(self.order, matching.pop())
        # The step may have filled in the samples that were dropped.
        return np.arange(rows) if rows == self.loaded and self._is_sorted and not matching else None

    @property
    def _is_sorted(self) -> bool:
        """Whether the batch keeps its samples in the order in which they were loaded."""
        return list(self.order) == sorted(self.order)


def trace_origins(
    collate: Callable[[Any], Any], samples: list[Any], batch: Any
) -> tuple[Any, SampleOrigins]:
    """Find which of `samples` the collated `batch` holds, and in which order.

    Return the batch to use, and a `SampleOrigins` that lists those samples. To find them, each
    sample is collated once more, alone. If `collate` has reordered the samples, they are passed to
    it again in that new order, and the resulting batch is returned. It then does not matter whether
    the step function undoes the reordering. Raises `ConfigError` if the order cannot be found and a
    sample's collated values depend on the other samples.
    """

    def collated(positions: Sequence[int]) -> Any:
        with contextlib.suppress(Exception):
            return collate(copy_batch([samples[position] for position in positions]))
        return None

    count = len(samples)
    if _is_empty(batch):
        return None, SampleOrigins(count, ())
    singles = [batch] if count == 1 else [collated([position]) for position in range(count)]
    kept_positions = [position for position in range(count) if not _is_empty(singles[position])]

    def with_origins(batch: Any, order: Sequence[int]) -> tuple[Any, SampleOrigins]:
        alone = [singles[position] for position in order]
        return batch, SampleOrigins(count, order, _expansions(batch, alone), single=alone[0])

    alone = [singles[position] for position in kept_positions]
    if count == 1 or (kept_positions and is_in_order(batch, alone)):
        return with_origins(batch, kept_positions)
    if len(kept_positions) == 1 and digest(batch) == digest(alone[0]):
        return with_origins(batch, kept_positions)
    matched = find_order(batch, alone) if kept_positions else None
    order = kept_positions if matched is None else [kept_positions[number] for number in matched]
    if order != kept_positions:
        recollated = collated(order)
        if is_in_order(recollated, [singles[position] for position in order]):
            return with_origins(recollated, order)
    elif rows_in(batch) == count and _is_rotation(collated([*range(1, count), 0]), batch):
        return batch, SampleOrigins.unchanged(count)
    order = sorted(order)
    alone = [singles[position] for position in order]
    if not order or (
        len(order) < count and matched is None and not _same_shapes(collated(order), batch)
    ):
        raise ConfigError(_UNKNOWN_ORDER_MESSAGE)
    if not keeps_values(batch, alone):
        is_random = digest(collated(order)) != digest(collated(order))
        if not is_random:
            raise ConfigError(_UNKNOWN_ORDER_MESSAGE)
    return batch, SampleOrigins(count, order, alone=alone, single=alone[0])


def _is_empty(batch: Any) -> bool:
    """Return whether a batch holds no sample, as after its `collate_fn` has dropped them all."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch.ndim > 0 and not getattr(batch, "is_nested", False) and not len(batch)
    if isinstance(batch, list | tuple | Mapping):
        return all(map(_is_empty, leaves(batch)))
    return batch is None


def _expansions(batch: Any, singles: Sequence[Any]) -> list[list[int]]:
    """Return the number of rows per sample, for each array in `batch` that concatenates samples.

    An example is a flat array of all samples' tokens. Arrays with one row per sample are left out.
    `singles` holds each sample collated alone.
    """
    fields = list(fields_of(batch, singles))
    sizes = [[len(single) for single in field.singles] for field in fields]
    pairs = zip(sizes, fields, strict=True)
    return [
        row_counts
        for row_counts, field in pairs
        if sum(row_counts) == len(field.batch) != len(singles)
    ]


def _same_shapes(first: Any, second: Any) -> bool:
    """Return whether two batches have tensors of the same shapes, or False if `first` is None."""
    shapes = [[tuple(array.shape) for array in tensors_in(batch)] for batch in (first, second)]
    return first is not None and shapes[0] == shapes[1]


def _is_rotation(rotated: Any, batch: Any) -> bool:
    """Return whether `rotated` is `batch` with its first row moved to the end.

    `rotated` must be collated from the same samples as `batch`, with the first sample moved to the
    end. A match shows that the `collate_fn` keeps the samples' order, even if it makes each row
    depend on the other samples, as a normalization does.
    """
    fields = list(fields_of(batch, [rotated])) if _same_shapes(rotated, batch) else []
    return any(not (field.batch == field.batch[0]).all() for field in fields) and all(
        np.allclose(
            np.roll(field.batch, -1, 0), field.singles[0], rtol=1e-4, atol=1e-6, equal_nan=True
        )
        if field.batch.dtype.kind == "f"
        else np.array_equal(np.roll(field.batch, -1, 0), field.singles[0])
        for field in fields
    )
