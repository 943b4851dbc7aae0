"""Arrow's columns as rows. A value's type follows from the schema and from that value alone.

A column's type, apart from how a file encodes it and from which packages are imported.
"""

from __future__ import annotations

import json
import pickletools
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_FORM = b"form"
_RAYS_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAYS_RAGGED = "ray.data.arrow_variable_shaped_tensor"
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(kind, lists | views) and not pa.types.is_map(kind)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def form_of(field: pa.Field) -> dict[str, Any] | None:
    """For a `plain` field of tensors: their `shape`, unless each has its own, and `axes`."""
    text = (field.metadata or {}).get(_FORM)
    return None if text is None else dict(json.loads(text))


def plain(field: pa.Field) -> pa.Field:
    """Without dictionaries and views, and with each tensor as its storage and its form."""
    kind, form = field.type, _form(field)
    if isinstance(kind, pa.BaseExtensionType) and (form is not None or is_list(kind.storage_type)):
        kind = kind.storage_type
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(plain, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(plain(kind.key_field).type, plain(kind.item_field).type)
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(plain(kind.value_field), kind.list_size)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = (pa.list_ if pa.types.is_list(kind) else pa.large_list)(plain(kind.value_field))
    kind = next((new for view, new in _WITHOUT_VIEWS.items() if kind == view), kind)
    return pa.field(field.name, kind, metadata=None if form is None else {_FORM: json.dumps(form)})


def merged(one: pa.Field, other: pa.Field) -> pa.Field | None:
    """The `plain` field that holds the values of both, if there is one."""
    if pa.types.is_null(one.type) or pa.types.is_null(other.type):
        return other if pa.types.is_null(one.type) else one
    if any(alike(one.type) and alike(other.type) for alike in (pa.types.is_timestamp, is_text)):
        return one  # As pyarrow has it. No one type holds all times, and text would become bytes.
    try:
        both = [pa.schema([one]), pa.schema([other])]
        field = pa.unify_schemas(both, promote_options="permissive").field(0)
    except pa.ArrowException:
        return None
    return field if list(_forms(one)) == list(_forms(other)) == list(_forms(field)) else None


def described(field: pa.Field) -> str:
    shapes = (f" of shape {form['shape']}" for form in _forms(field) if form["shape"])
    return f"{field.type}{''.join(shapes)}"


def _forms(field: pa.Field) -> Iterator[dict[str, Any]]:
    if (form := form_of(field)) is not None:
        yield form
    for number in range(field.type.num_fields):
        yield from _forms(field.type.field(number))


def _form(field: pa.Field) -> dict[str, Any] | None:
    kind, notes = field.type, field.metadata or {}
    name = getattr(kind, "extension_name", notes.get(b"ARROW:extension:name", b"").decode())
    if isinstance(kind, pa.FixedShapeTensorType):
        axes = kind.permutation
        return {"shape": kind.shape, "axes": axes if axes and axes != sorted(axes) else None}
    if name in _RAYS_FIXED:
        shape = getattr(kind, "shape", None)
        if shape is None:
            shape = _rays_shape(notes[b"ARROW:extension:metadata"])
        return {"shape": list(shape), "axes": None}
    return {"shape": None, "axes": None} if name == _RAYS_RAGGED else None


def _rays_shape(text: bytes) -> list[int]:
    """Older versions of Ray pickle it. Its numbers are read off, and nothing is run."""
    if not text.startswith(b"\x80"):
        return list(json.loads(text))
    return [n for code, n, _ in pickletools.genops(text) if "INT" in code.name and n is not None]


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
