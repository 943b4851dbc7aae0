"""A column's type, apart from how a file encodes it and from which packages are imported."""

from __future__ import annotations

import json
import pickletools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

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
