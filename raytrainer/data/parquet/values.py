"""Arrow's columns as rows. A value's type follows from the schema and from that value alone."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.parquet.types import form_of, is_list


def rows_of(table: pa.Table) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(table.num_rows)]
    for field, column in zip(table.schema, table.combine_chunks().columns, strict=True):
        values = (value for chunk in column.chunks for value in _values(chunk, field))
        for row, value in zip(rows, values, strict=True):
            row[field.name] = value
    return rows


def _values(array: pa.Array, field: pa.Field) -> list[Any]:
    """Numbers keep their type, so that a float32 column collates to a float32 tensor."""
    kind = field.type
    if not (_is_number(kind) or is_list(kind) or pa.types.is_struct(kind)):
        return list(array.to_pylist())
    if array.null_count:
        present = iter(_values(array.drop_null(), field))
        return [next(present) if valid else None for valid in array.is_valid().to_pylist()]
    if _is_number(kind):
        return list(array.to_numpy())
    values = _lists(array, kind.value_field) if is_list(kind) else _structs(array, kind)
    if (form := form_of(field)) is None:
        return values
    if form["shape"] is None:
        return [np.reshape(value["data"], value["shape"]) for value in values]
    return [np.reshape(value, form["shape"]).transpose(_axes(form)).copy() for value in values]


def _structs(array: pa.Array, kind: pa.StructType) -> list[Any]:
    parts = {f.name: _values(part, f) for f, part in zip(kind, array.flatten(), strict=True)}
    return [{name: values[row] for name, values in parts.items()} for row in range(len(array))]


def _lists(array: pa.Array, inner: pa.Field) -> list[Any]:
    items = array.flatten()
    spans = list(pairwise([0, *np.cumsum(_lengths(array)).tolist()]))
    if (dtype := _dtype(inner)) is None:
        values = _values(items, inner)
        return [values[start:stop] for start, stop in spans]
    whole = _block(items)

    def row(start: int, stop: int) -> Any:
        if start == stop:
            return np.empty(0, dtype)
        block = _block(items[start:stop]) if whole is None else whole[start:stop]
        return _values(items[start:stop], inner) if block is None else block.copy()

    return [row(*span) for span in spans]


def _block(array: pa.Array) -> np.ndarray | None:
    """As one array, unless it is ragged or has a null that no NaN can stand for."""
    if array.null_count and not pa.types.is_floating(array.type):
        return None
    if not is_list(array.type):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    lengths = _lengths(array)
    if not len(lengths) or lengths.min() != lengths.max():
        return None
    if not lengths[0]:
        return np.empty((len(array), 0), _dtype(array.type.value_field))
    inner = _block(array.flatten())
    return None if inner is None else inner.reshape(len(array), lengths[0], *inner.shape[1:])


def _dtype(field: pa.Field) -> Any:
    """Of the numbers at the bottom of nested lists, if that is what they hold."""
    if form_of(field) is not None:
        return None
    if is_list(field.type):
        return _dtype(field.type.value_field)
    numeric = _is_number(field.type) or pa.types.is_boolean(field.type)
    return pa.array([], field.type).to_numpy(zero_copy_only=False).dtype if numeric else None


def _axes(form: dict[str, Any]) -> list[int]:
    return list(form["axes"] or range(len(form["shape"])))


def _lengths(array: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(array).to_numpy())


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))
