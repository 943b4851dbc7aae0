"""Matches the step function's predictions to their samples, and joins those of all microbatches.

A row is one entry along a prediction's first dimension. A head is one of several outputs of a
model, such as an item of a tuple or a dict.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrainer.data.loader import Microbatch
from raytrainer.data.sample_count import is_stacked, slice_batch
from raytrainer.data.sample_matching import SampleOrigins
from raytrainer.errors import ConfigError
from raytrainer.train.context import Context
from raytrainer.train.prefetch import move_microbatch
from raytrainer.utils.device import CopyStream
from raytrainer.utils.pytree import concatenate_batches, tensors_in

Path = tuple[Any, ...]  # The keys that lead to a part of the step function's predictions.
_ARRAYS = (torch.Tensor, np.ndarray)


class MultiHeadOutput(tuple[Any, ...]):
    """Marks a predicted list whose items are the outputs of several model heads, not samples.

    This tuple stands in for the step function's list while predictions are collected, because a
    plain `list` then always means one item for each sample.
    """


class MicrobatchPredictions(NamedTuple):
    """Holds the predictions of one microbatch, in the order in which its samples were loaded.

    Attributes:
        loaded: The number of samples loaded, including any that the `collate_fn` has dropped.
        samples: For each row of `preds`, its sample's position among the loaded samples. None if
            the rows do not correspond to samples.
        keys: For each row of `preds`, the index that the sampler gave its sample, if there is one.
    """

    preds: Any
    loaded: int
    samples: np.ndarray | None = None
    keys: Sequence[Any] | None = None


@dataclass
class IndexedPredictor:
    """Predicts microbatches, and finds which input sample each row of the predictions belongs to.

    Each microbatch's `origin` must be a `SampleOrigins`, which says how the `collate_fn` has
    reordered or dropped the samples.

    Attributes:
        predict: Calls the user's step function, and returns its predictions or None.
        stored: The predictions are to be written to files, so each row must belong to a sample.
        fixed_calls: Every rank must call the step function equally often, so no extra call is made.
    """

    predict: Callable[[Microbatch], Any]
    context: Context
    stored: bool
    fixed_calls: bool

    def __post_init__(self) -> None:
        self._by_sample: dict[Path, bool] = {}  # Whether a part's length follows the batch's.
        self._dimensions: dict[Path, int] = {}  # It has each array's ndim for several samples.

    def __call__(self, microbatch: Microbatch) -> MicrobatchPredictions:
        """Return a microbatch's predictions, in the order in which its samples were loaded."""
        origins: SampleOrigins = microbatch.origin
        if (preds := self._predict_normalized(microbatch)) is None:
            return MicrobatchPredictions(None, origins.loaded)
        rows = count_rows(preds)
        if origins.alone:
            preds, samples = self._one_by_one(microbatch, preds)
        elif rows is not None and not microbatch.is_count_exact:
            origins = origins if rows == origins.loaded else SampleOrigins.unchanged(rows)
            samples = np.arange(rows)
        else:
            samples = None if rows is None else origins.samples_for_rows(rows)
        if samples is None:
            if self.stored and rows is not None:
                raise _row_count_error(rows, microbatch.samples)
            if list(origins.order) != sorted(origins.order):
                raise _row_count_error(rows, microbatch.samples)
            only = origins.keys if origins.loaded == 1 else None
            return MicrobatchPredictions(preds, origins.loaded, None, only)
        if (np.diff(samples) < 0).any():
            order = samples.argsort(kind="stable")
            preds, samples = _reorder_rows(preds, order), samples[order]
        keys = None if origins.keys is None else [origins.keys[sample] for sample in samples]
        return MicrobatchPredictions(preds, origins.loaded, samples, keys)

    def _one_by_one(self, microbatch: Microbatch, together: Any) -> tuple[Any, np.ndarray | None]:
        """Predict each sample alone, since the `collate_fn` hides the samples' order in a batch.

        Return the joined predictions, and for each of their rows the position of its sample.
        `together` has the predictions for the microbatch as a whole. If it has another number of
        rows, return `together` and None instead, or raise if the predictions go to files.
        """
        origins: SampleOrigins = microbatch.origin
        if self.fixed_calls:
            raise unknown_order_error("lockstep")
        parts, samples = [], []
        for position, batch in zip(origins.order, origins.alone, strict=True):
            single = microbatch._replace(samples=1, batch=batch, origin=SampleOrigins.unchanged(1))
            if (preds := self._predict_normalized(self._on_device(single))) is not None:
                parts.append(preds)
                samples += [position] * (count_rows(preds) or 0)
        if (rows := count_rows(together)) != len(samples):
            if self.stored:
                raise _row_count_error(rows, microbatch.samples)
            return together, None
        return _join_parts(parts), np.array(samples, np.int64)

    def _on_device(self, microbatch: Microbatch) -> Microbatch:
        """Return a microbatch with its tensors on this rank's device."""
        return move_microbatch(microbatch, CopyStream(self.context.device).move)

    def _predict_normalized(self, microbatch: Microbatch) -> Any:
        """Predict a microbatch, and convert the result so that its types show what is per sample.

        Afterwards a list or an array has one entry for each sample, and a tuple or a dict has one
        for each of the model's outputs.
        """

        def normalized(value: Any, path: Path) -> Any:
            if isinstance(value, _ARRAYS):
                if microbatch.samples > 1:
                    self._dimensions[path] = value.ndim
                elif value.ndim + 1 == self._dimensions.get(path):
                    return value[None]  # The step function has squeezed the batch dimension away.
                square = self.stored and value.shape[:2] == (microbatch.samples,) * 2
                if (
                    square
                    and microbatch.samples > 1
                    and not self._length_follows_samples(microbatch, path, default=True)
                ):
                    raise ConfigError(
                        "The first dimension of the step's predictions does not count the samples. "
                        "For predict's output, put the batch first, or return a tuple of heads."
                    )
                return value
            if isinstance(value, Mapping):
                return {key: normalized(item, (*path, key)) for key, item in value.items()}
            if not isinstance(value, list | tuple):
                return value
            if not hasattr(value, "_fields") and self._has_samples(microbatch, value, path):
                return list(value)
            heads = [normalized(item, (*path, number)) for number, item in enumerate(value)]
            return _tuple_like(value, heads) if isinstance(value, tuple) else MultiHeadOutput(heads)

        return normalized(self.predict(microbatch), ())

    def _has_samples(self, microbatch: Microbatch, value: Sequence[Any], path: Path) -> bool:
        """Return whether a list or tuple in the predictions has one item for each sample.

        The alternative is one item for each of several model outputs, as in `(logits, features)`.
        `path` is the place of `value` in the nested predictions.
        """
        if path in self._by_sample:
            return self._by_sample[path]
        origins: SampleOrigins = microbatch.origin
        lengths = set(map(_length, value))
        rows = lengths.pop() if len(lengths) == 1 else None
        as_heads = rows is not None and origins.samples_for_rows(rows) is not None
        as_samples = origins.samples_for_rows(len(value)) is not None
        if not microbatch.is_count_exact:
            sizes = _possible_sizes(microbatch.batch)
            is_listed = (
                isinstance(microbatch.batch, list) and len(value) == len(microbatch.batch) != rows
            )
            as_heads, as_samples = rows in sizes and not is_listed, len(value) in sizes
        if as_heads and as_samples:
            usual = None if isinstance(value, list) and len(value) > 1 else isinstance(value, list)
            return self._length_follows_samples(microbatch, path, usual)
        if as_heads or (as_samples and len(value) > 1 and isinstance(value, list)):
            self._by_sample[path] = as_samples
        if isinstance(value, tuple) and as_samples:  # It may hold heads of several lengths.
            return self._length_follows_samples(microbatch, path, default=False)
        return isinstance(value, list) and not as_heads

    def _length_follows_samples(
        self, microbatch: Microbatch, path: Path, default: bool | None
    ) -> bool:
        """Return whether the predictions' list or array at `path` grows with the number of samples.

        This predicts a resized microbatch to find out. If that is impossible, it returns `default`,
        or raises if `default` is None.
        """
        if path not in self._by_sample and not self.fixed_calls:
            for other in _resized(microbatch):
                with contextlib.suppress(Exception), self.context._trial():
                    pair = (microbatch, self._on_device(other))
                    lengths = [len(_get_at_path(self.predict(variant), path)) for variant in pair]
                    self._by_sample[path] = lengths[0] != lengths[1]
                    break
        if path in self._by_sample or default is not None:
            return self._by_sample.setdefault(path, bool(default))
        raise ConfigError(
            f"The step returned a list of {microbatch.samples} items with {microbatch.samples} "
            "rows each, which could be one for each head or for each sample. Return heads as a "
            "dict, or choose another batch size."
        )


def unknown_order_error(feature: str) -> ConfigError:
    """Return the error for predictions that cannot be matched to their samples.

    The `collate_fn` hides the samples' order, and `feature` rules out predicting them one by one.
    """
    return ConfigError(
        "predict cannot tell which sample each row of a batch belongs to, since the collate_fn "
        f"does not show their order, and with {feature} it cannot predict them one by one. Have "
        "it give one row for each sample, in their order, or set micro_batch_size=1."
    )


def joined_origins(parts: Sequence[SampleOrigins]) -> SampleOrigins:
    """Merge consecutive microbatches' `SampleOrigins`, which say what samples each one holds."""
    order: list[int] = []
    starts = np.cumsum([0, *(part.loaded for part in parts)]).tolist()
    for start, part in zip(starts, parts, strict=False):
        order += [start + position for position in part.order]
    keys = [key for part in parts for key in part.keys or ()]
    return replace(SampleOrigins(starts[-1], order), keys=keys if len(keys) == starts[-1] else None)


def concatenate(parts: Sequence[MicrobatchPredictions]) -> Any:
    """Join the microbatches' predictions, sorted by sampler index if every sample has one."""
    by_sample = all(part.samples is not None or part.loaded == 1 for part in parts)
    joined = _join_parts([part.preds for part in parts], by_sample)
    if not parts or any(part.keys is None for part in parts):
        return _as_returned(joined)
    keys = [key for part in parts for key in part.keys or ()]
    return _as_returned(_reorder_rows(joined, np.argsort(keys, kind="stable")))


def count_rows(preds: Any) -> int | None:
    """Return the length that all lists and arrays in nested predictions share, or else None."""
    lengths = {len(head) for head in _heads(preds) if _has_rows(head)}
    return lengths.pop() if len(lengths) == 1 else None


def _row_count_error(rows: int | None, samples: int) -> ConfigError:
    """Return the error for predictions that do not have one row for each sample."""
    given = "heads of different lengths" if rows is None else f"{rows} predictions"
    return ConfigError(
        f"The step gives {given} for {samples} samples, so predict cannot tell whose they are. "
        "Return one row for each sample, or a list with an item for each."
    )


def _resized(microbatch: Microbatch) -> Iterator[Microbatch]:
    """Yield smaller and larger variants of a microbatch, to see which output lengths change."""
    if microbatch.samples > 1 and microbatch.origin.single is not None:
        yield microbatch._replace(samples=1, batch=microbatch.origin.single)
    with contextlib.suppress(Exception):
        yield microbatch._replace(
            samples=2 * microbatch.samples, batch=concatenate_batches([microbatch.batch] * 2)
        )
    if microbatch.samples > 1 and is_stacked(microbatch.batch, microbatch.samples):
        yield microbatch._replace(
            samples=1, batch=slice_batch(microbatch.batch, 0, 1, microbatch.samples)
        )
    elif type(microbatch.batch) is list:
        yield microbatch._replace(samples=2 * microbatch.samples, batch=microbatch.batch * 2)


def _possible_sizes(batch: Any) -> set[int]:
    """Return each length in a collated batch that could be its number of samples.

    These are its arrays' first two dimensions, and its own length if it is a list.
    """
    lengths = {length for array in tensors_in(batch) for length in array.shape[:2]}
    return lengths | ({len(batch)} if isinstance(batch, list) else set())


def _get_at_path(value: Any, path: Path) -> Any:
    """Return the part of a nested value at `path`, or None if there is none."""
    with contextlib.suppress(LookupError, TypeError):
        for key in path:
            value = value[key]
        return value
    return None


def _length(value: Any) -> int | None:
    """Return the length of a list, tuple or array, or the length that a dict's values all have.

    Return None for any other value, such as a scalar or a dict whose values differ in length.
    """
    if isinstance(value, Mapping):
        lengths = set(map(_length, value.values()))
        return lengths.pop() if len(lengths) == 1 else None
    return len(value) if _has_rows(value) or isinstance(value, tuple) else None


def _has_rows(head: Any) -> bool:
    """Return whether a value is a list, or an array with at least one dimension."""
    return isinstance(head, list) or (isinstance(head, _ARRAYS) and head.ndim > 0)


def _heads(preds: Any) -> Iterator[Any]:
    """Yield the leaves of predictions that are nested in dicts and tuples."""
    if isinstance(preds, dict | tuple):
        for item in preds.values() if isinstance(preds, dict) else preds:
            yield from _heads(item)
    else:
        yield preds


def _tuple_like(heads: Any, items: list[Any]) -> Any:
    """Return the items as a tuple of the same type as `heads`, which may be a named tuple."""
    return type(heads)(*items) if hasattr(heads, "_fields") else type(heads)(items)


def _as_returned(preds: Any) -> Any:
    """Turn each `MultiHeadOutput` in `preds` back into the list that the step function returned."""
    if isinstance(preds, dict):
        return {key: _as_returned(item) for key, item in preds.items()}
    if isinstance(preds, tuple):
        heads = list(map(_as_returned, preds))
        return heads if isinstance(preds, MultiHeadOutput) else _tuple_like(preds, heads)
    return preds


def _reorder_rows(preds: Any, rows: np.ndarray) -> Any:
    """Reorder by the indices in `rows` every list or array in `preds` that has that length."""
    if isinstance(preds, dict):
        return {key: _reorder_rows(item, rows) for key, item in preds.items()}
    if isinstance(preds, tuple):
        return _tuple_like(preds, [_reorder_rows(item, rows) for item in preds])
    if not _has_rows(preds) or len(preds) != len(rows):
        return preds
    return [preds[row] for row in rows] if isinstance(preds, list) else preds[rows]


def _join_parts(parts: Sequence[Any], by_sample: bool = True) -> Any:
    """Concatenate several microbatches' predictions, separately for each model output.

    If a microbatch's dict lacks a key, its samples get None under that key. `by_sample` says that
    the predictions have one row for each sample. If so, arrays that differ in shape beyond the
    first dimension become one list of their rows. Otherwise such arrays raise a `ConfigError`.
    """
    first = parts[0] if parts else []
    if all(isinstance(part, dict) for part in parts) and parts:
        keys = {key: None for part in parts for key in part}
        gaps = [[None] * (count_rows(part) or 0) for part in parts]
        pairs = list(zip(parts, gaps, strict=True))
        return {
            key: _join_parts([part.get(key, gap) for part, gap in pairs], by_sample) for key in keys
        }
    if isinstance(first, tuple):
        return _tuple_like(
            first, [_join_parts(head, by_sample) for head in zip(*parts, strict=True)]
        )
    if parts and all(isinstance(part, _ARRAYS) for part in parts):
        max_ndim = max(part.ndim for part in parts)
        # A step function may squeeze the batch's dimension away where it has one sample.
        parts = [part[None] if part.ndim == max_ndim - 1 else part for part in parts]
        if not by_sample and len({part.shape[1:] for part in parts}) > 1:
            raise ConfigError(
                "The predictions differ in shape between microbatches, and their rows are not the "
                "samples. Return a list with an item for each sample."
            )
    if not all(map(_has_rows, parts)):
        return list(parts)
    if len({(type(part), getattr(part, "shape", ())[1:]) for part in parts}) == 1:
        if isinstance(first, torch.Tensor):
            return torch.cat(list(parts))
        if isinstance(first, np.ndarray):
            return np.concatenate(parts)
    return [row for part in parts for row in part]
