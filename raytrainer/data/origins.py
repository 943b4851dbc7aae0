"""Finds by experiment which samples a `collate_fn` has put into a batch, and in which order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from raytrainer.data import matching
from raytrainer.data.counting import rows_in
from raytrainer.data.nested import copied, leaves, tensors_in
from raytrainer.errors import ConfigError

_DEPENDENT = (
    "predict cannot tell which sample each row of a batch belongs to: the collate_fn does not "
    "show their order, and it treats a sample differently when it is alone. Have it give one row "
    "for each sample, in their order, or set micro_batch_size=1 to predict each alone."
)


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
    keys: Sequence[Any] | None = field(default=None, kw_only=True)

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
    if count == 1 or (kept and matching.is_in_order(batch, alone)):
        return known(batch, kept)
    if len(kept) == 1 and matching.digest(batch) == matching.digest(alone[0]):
        return known(batch, kept)
    found = matching.find_order(batch, alone) if kept else None
    order = kept if found is None else [kept[number] for number in found]
    if order != kept:
        again = collated(order)
        if matching.is_in_order(again, [singles[position] for position in order]):
            return known(again, order)
    elif rows_in(batch) == count and _is_rotation(collated([*range(1, count), 0]), batch):
        return batch, SampleOrigins.unchanged(count)
    order = sorted(order)
    alone = [singles[position] for position in order]
    if not order or (
        len(order) < count and found is None and not _same_shapes(collated(order), batch)
    ):
        raise ConfigError(_DEPENDENT)
    if not matching.keeps_values(batch, alone):
        is_random = matching.digest(collated(order)) != matching.digest(collated(order))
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
    fields = list(matching.fields_of(batch, singles))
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
    fields = list(matching.fields_of(batch, [rotated])) if _same_shapes(rotated, batch) else []
    return any(not (each.batch == each.batch[0]).all() for each in fields) and all(
        np.allclose(np.roll(each.batch, -1, 0), each.singles[0], 1e-4, 1e-6, equal_nan=True)
        if each.batch.dtype.kind == "f"
        else np.array_equal(np.roll(each.batch, -1, 0), each.singles[0])
        for each in fields
    )
