"""Normalizes Arrow schemas, and decodes Arrow tables into Python rows.

A value's Python type follows from the schema and from that value alone. It does not depend on how a
file encodes the column, or on which packages have registered extension types. A tensor column is
normalized to its storage type, with its "form" (shape and axis order) in the field's metadata.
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

_TENSOR_FORM_KEY = b"form"
_RAY_FIXED_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_RAGGED_TENSOR = "ray.data.arrow_variable_shaped_tensor"
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def _is_list(arrow_type: pa.DataType) -> bool:
    """Return whether the type is any of Arrow's list types, other than a map."""
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(arrow_type, lists | views) and not pa.types.is_map(arrow_type)


def is_text_type(arrow_type: pa.DataType) -> bool:
    """Return whether the type holds strings or bytes."""
    return arrow_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _tensor_form(field: pa.Field) -> dict[str, Any] | None:
    """Return the `shape` and `axes` (axis order) of a tensor column, or None for other columns.

    They are read from the metadata that `normalize_field` wrote. The shape is None if each tensor
    has its own.
    """
    text = (field.metadata or {}).get(_TENSOR_FORM_KEY)
    return None if text is None else dict(json.loads(text))


def normalize_field(field: pa.Field) -> pa.Field:
    """Return the field with dictionary, view and tensor types replaced by plain Arrow types."""
    arrow_type, form = field.type, _read_tensor_form(field)
    if isinstance(arrow_type, pa.BaseExtensionType) and (
        form is not None or _is_list(arrow_type.storage_type)
    ):
        arrow_type = arrow_type.storage_type
    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    if pa.types.is_struct(arrow_type):
        arrow_type = pa.struct(map(normalize_field, arrow_type))
    elif pa.types.is_map(arrow_type):
        arrow_type = pa.map_(
            normalize_field(arrow_type.key_field).type, normalize_field(arrow_type.item_field).type
        )
    elif pa.types.is_fixed_size_list(arrow_type):
        arrow_type = pa.list_(normalize_field(arrow_type.value_field), arrow_type.list_size)
    elif pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        arrow_type = (pa.list_ if pa.types.is_list(arrow_type) else pa.large_list)(
            normalize_field(arrow_type.value_field)
        )
    arrow_type = next(
        (new for view, new in _VIEW_REPLACEMENTS.items() if arrow_type == view), arrow_type
    )
    return pa.field(
        field.name,
        arrow_type,
        metadata=None if form is None else {_TENSOR_FORM_KEY: json.dumps(form)},
    )


def merge_fields(one: pa.Field, other: pa.Field) -> pa.Field | None:
    """Return an Arrow field whose type can hold the values of both fields, or None if none can.

    Both fields must come from `normalize_field`.
    """
    if pa.types.is_null(one.type) or pa.types.is_null(other.type):
        return other if pa.types.is_null(one.type) else one
    if any(
        alike(one.type) and alike(other.type) for alike in (pa.types.is_timestamp, is_text_type)
    ):
        # The first type wins, as in pyarrow: no unit holds all times, and text would become bytes.
        return one
    try:
        both = [pa.schema([one]), pa.schema([other])]
        field = pa.unify_schemas(both, promote_options="permissive").field(0)
    except pa.ArrowException:
        return None
    return (
        field
        if list(_nested_tensor_forms(one))
        == list(_nested_tensor_forms(other))
        == list(_nested_tensor_forms(field))
        else None
    )


def describe_field(field: pa.Field) -> str:
    """Return the field's type and tensor shapes as text for an error message."""
    shapes = (f" of shape {form['shape']}" for form in _nested_tensor_forms(field) if form["shape"])
    return f"{field.type}{''.join(shapes)}"


def _nested_tensor_forms(field: pa.Field) -> Iterator[dict[str, Any]]:
    """Yield the shape and axis order of each tensor type in an Arrow field, at any depth.

    The field must come from `normalize_field`.
    """
    if (form := _tensor_form(field)) is not None:
        yield form
    for number in range(field.type.num_fields):
        yield from _nested_tensor_forms(field.type.field(number))


def _read_tensor_form(field: pa.Field) -> dict[str, Any] | None:
    """Return the shape and axis order of an Arrow or Ray tensor field, or None for other fields."""
    arrow_type, metadata = field.type, field.metadata or {}
    name = getattr(
        arrow_type, "extension_name", metadata.get(b"ARROW:extension:name", b"").decode()
    )
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        axes = arrow_type.permutation
        return {"shape": arrow_type.shape, "axes": axes if axes and axes != sorted(axes) else None}
    if name in _RAY_FIXED_TENSORS:
        shape = getattr(arrow_type, "shape", None)
        if shape is None:
            shape = _parse_ray_shape(metadata[b"ARROW:extension:metadata"])
        return {"shape": list(shape), "axes": None}
    return {"shape": None, "axes": None} if name == _RAY_RAGGED_TENSOR else None


def _parse_ray_shape(text: bytes) -> list[int]:
    """Parse the shape in the metadata of a Ray tensor column.

    Older versions of Ray pickle the shape. Its integers are read from the opcodes, so no code runs.
    """
    if not text.startswith(b"\x80"):
        return list(json.loads(text))
    return [n for code, n, _ in pickletools.genops(text) if "INT" in code.name and n is not None]


def decode_rows(table: pa.Table) -> list[dict[str, Any]]:
    """Decode an Arrow table, whose fields come from `normalize_field`, into one dict per row."""
    rows: list[dict[str, Any]] = [{} for _ in range(table.num_rows)]
    for field, column in zip(table.schema, table.combine_chunks().columns, strict=True):
        values = (value for chunk in column.chunks for value in _decode_values(chunk, field))
        for row, value in zip(rows, values, strict=True):
            row[field.name] = value
    return rows


def _decode_values(array: pa.Array, field: pa.Field) -> list[Any]:
    """Decode an Arrow array into a list of Python values.

    Numbers keep their dtype, so that a float32 column collates to a float32 tensor.
    """
    arrow_type = field.type
    if not (_is_number(arrow_type) or _is_list(arrow_type) or pa.types.is_struct(arrow_type)):
        return list(array.to_pylist())
    if array.null_count:
        present = iter(_decode_values(array.drop_null(), field))
        return [next(present) if valid else None for valid in array.is_valid().to_pylist()]
    if _is_number(arrow_type):
        return list(array.to_numpy())
    values = (
        _decode_lists(array, arrow_type.value_field)
        if _is_list(arrow_type)
        else _decode_structs(array, arrow_type)
    )
    if (form := _tensor_form(field)) is None:
        return values
    if form["shape"] is None:
        return [np.reshape(value["data"], value["shape"]) for value in values]
    return [
        np.reshape(value, form["shape"]).transpose(_axis_order(form)).copy() for value in values
    ]


def _decode_structs(array: pa.Array, arrow_type: pa.StructType) -> list[Any]:
    """Decode a struct array without nulls into dicts."""
    parts = {
        f.name: _decode_values(part, f) for f, part in zip(arrow_type, array.flatten(), strict=True)
    }
    return [{name: values[row] for name, values in parts.items()} for row in range(len(array))]


def _decode_lists(array: pa.Array, inner: pa.Field) -> list[Any]:
    """Decode a list array without nulls. Rectangular lists of numbers become NumPy arrays."""
    items = array.flatten()
    spans = list(pairwise([0, *np.cumsum(_list_lengths(array)).tolist()]))
    if (dtype := _leaf_dtype(inner)) is None:
        values = _decode_values(items, inner)
        return [values[start:stop] for start, stop in spans]
    dense = _to_dense_array(items)

    def row(start: int, stop: int) -> Any:
        if start == stop:
            return np.empty(0, dtype)
        block = _to_dense_array(items[start:stop]) if dense is None else dense[start:stop]
        return _decode_values(items[start:stop], inner) if block is None else block.copy()

    return [row(*span) for span in spans]


def _to_dense_array(array: pa.Array) -> np.ndarray | None:
    """Convert an Arrow array of numbers, or of nested lists of numbers, to one NumPy array.

    Return None if the lists differ in length, or if a null cannot be represented as NaN.
    """
    if array.null_count and not pa.types.is_floating(array.type):
        return None
    if not _is_list(array.type):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    lengths = _list_lengths(array)
    if not len(lengths) or lengths.min() != lengths.max():
        return None
    if not lengths[0]:
        return np.empty((len(array), 0), _leaf_dtype(array.type.value_field))
    inner = _to_dense_array(array.flatten())
    return None if inner is None else inner.reshape(len(array), lengths[0], *inner.shape[1:])


def _leaf_dtype(field: pa.Field) -> Any:
    """Return the NumPy dtype of the innermost items of nested lists, or None if not numeric."""
    if _tensor_form(field) is not None:
        return None
    if _is_list(field.type):
        return _leaf_dtype(field.type.value_field)
    numeric = _is_number(field.type) or pa.types.is_boolean(field.type)
    return pa.array([], field.type).to_numpy(zero_copy_only=False).dtype if numeric else None


def _axis_order(form: dict[str, Any]) -> list[int]:
    """Return the axis permutation that turns a tensor as Arrow stores it into its logical layout.

    `form` holds the tensor column's `shape` and `axes`.
    """
    return list(form["axes"] or range(len(form["shape"])))


def _list_lengths(array: pa.Array) -> np.ndarray:
    """Return the length of each list in a list array."""
    return np.asarray(pc.list_value_length(array).to_numpy())


def _is_number(arrow_type: pa.DataType) -> bool:
    """Return whether the type is an integer or a floating-point type."""
    return bool(pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type))
