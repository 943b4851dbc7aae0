"""Splits nested state into JSON and tensors, so that loading it runs no pickled code."""

from __future__ import annotations

import base64
from collections import Counter, deque
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from raytrainer.errors import ConfigError
from raytrainer.redaction import contains_secret
from raytrainer.serialization.lazy_tensor import LazyTensor, TensorShard, materialize

# The dtypes that safetensors supports, with its names for them. Others are stored as raw bytes.
SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_NUMBERS = frozenset({bool, int, float, type(None)})
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def pack(state: Any, root_name: str = "state") -> tuple[Any, dict[str, Any]]:
    """Split state into JSON data, and a dict of the tensors that the data refers to by name.

    Every JSON object in the result has one key, which tags the type of its value. Raises
    `ConfigError` for a secret or an unsupported type, naming its path from `root_name`.
    """
    tensors: dict[str, Any] = {}

    def add_tensor(tensor: torch.Tensor | LazyTensor | TensorShard) -> str:
        name = str(len(tensors))
        tensors[name] = tensor
        return name

    def walk_tensor(value: torch.Tensor, path: str) -> Any:
        if value.is_quantized or value.is_meta or value.is_nested or value.is_mkldnn:
            raise ConfigError(f"{path} is a kind of tensor that a checkpoint cannot hold")
        if value.layout != torch.strided:
            coo, layout = value.to_sparse_coo(), str(value.layout).removeprefix("torch.")
            if value.is_sparse and value.dtype in SAFETENSORS_DTYPES:
                return {
                    "sparse": [
                        add_tensor(coo._indices()),
                        add_tensor(coo._values()),
                        list(value.shape),
                    ]
                }
            parts = [coo._indices(), coo._values(), list(value.shape), layout]
            blocks = value.values().shape[1:3] if layout.startswith("sparse_b") else None
            return {"compressed": walk([*parts, blocks and tuple(blocks)], path)}
        if value.dtype in SAFETENSORS_DTYPES:
            return {"tensor": add_tensor(value)}
        # `contiguous` would leave a single number its stride, which a view of bytes refuses.
        dense = value.resolve_conj().clone(memory_format=torch.contiguous_format)
        raw = dense.view(-1).view(torch.uint8)
        return {
            "raw": [add_tensor(raw), str(value.dtype).removeprefix("torch."), list(value.shape)]
        }

    def walk(value: Any, path: str) -> Any:
        if (kind := type(value)) in _NUMBERS or (kind is str and not contains_secret(value)):
            return value
        if kind in (dict, list, tuple):
            return walk_container(value, path)
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return {"number": [value.dtype.name, value.item()]}
        if isinstance(value, str) and contains_secret(value):
            raise ConfigError(
                f"{path} holds a secret, which a checkpoint must not store. Leave it out of the "
                "state, and read it from the environment where it is needed."
            )
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            return walk_tensor(value.detach(), path)
        if isinstance(value, LazyTensor | TensorShard):
            return {"tensor": add_tensor(value)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": add_tensor(torch.from_numpy(value.copy()))}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, Fraction):
            return {"fraction": [value.numerator, value.denominator]}
        if isinstance(value, Mapping | list | tuple | set | frozenset | deque):
            return walk_container(value, path)
        raise ConfigError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. Keep state as "
            "tensors, arrays, numbers, strings and bytes, in lists, tuples, sets and dicts."
        )

    def walk_container(value: Any, path: str) -> Any:
        if type(value) is not list and isinstance(value, Mapping):
            pairs = [[walk(k, path), walk(v, f"{path}[{k!r}]")] for k, v in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        items = [
            item if type(item) in _NUMBERS else walk(item, f"{path}[{index}]")
            for index, item in enumerate(value)
        ]
        if isinstance(value, list):
            return items
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        return {next(tag for tag, cls in _SEQUENCES.items() if isinstance(value, cls)): items}

    return walk(state, root_name), tensors


def unpack(data: Any, tensors: Mapping[str, Any]) -> Any:
    """Rebuild the state that `pack` has split into JSON data and tensors.

    A `LazyTensor` stays lazy, unless it has to become a NumPy array, a sparse tensor or a tensor of
    a dtype that safetensors lacks.
    """

    def walk(value: Any) -> Any:
        if isinstance(value, list):
            return [walk(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, body),) = value.items()
        match tag:
            case "tensor":
                return tensors[body]
            case "sparse":
                indices, values = materialize(tensors[body[0]]), materialize(tensors[body[1]])
                return torch.sparse_coo_tensor(indices, values, body[2], check_invariants=True)
            case "compressed":
                indices, values, shape, layout, blocks = walk(body)
                coo = torch.sparse_coo_tensor(
                    materialize(indices), materialize(values), shape, check_invariants=True
                )
                return coo.to_sparse(layout=_torch_constant(layout, torch.layout), blocksize=blocks)
            case "raw":
                return (
                    materialize(tensors[body[0]])
                    .clone()
                    .view(_torch_constant(body[1], torch.dtype))
                    .view(body[2])
                )
            case "array":
                return materialize(tensors[body]).numpy()
            case "number":
                return np.dtype(body[0]).type(body[1])
            case "bytes":
                return base64.b64decode(body)
            case "fraction":
                return Fraction(int(body[0]), int(body[1]))
            case "dict" | "counter":
                items = {walk(key): walk(item) for key, item in body}
                return Counter(items) if tag == "counter" else items
            case "deque":
                return deque(walk(body[0]), body[1])
        return _SEQUENCES[tag](walk(body))

    return walk(data)


def map_state_tensors(state: Any, transform: Callable[[Any], Any]) -> Any:
    """Return a copy of `state` in which each tensor is replaced by `transform(tensor)`."""
    data, tensors = pack(state)
    return unpack(data, {name: transform(tensor) for name, tensor in tensors.items()})


def match_tensors(data: Any, template: Any) -> dict[str, Any]:
    """Return, by the name of each tensor in packed `data`, the value that `template` has for it.

    `template` consists of nested dicts with some of the state's keys. A tensor in it stands for the
    tensor at its key, and any other value for all the dense tensors below its key.
    """
    matches: dict[str, Any] = {}

    def walk(value: Any, match: Any) -> None:
        if isinstance(match, Mapping):
            for key, item in value.get("dict", ()) if isinstance(value, dict) else ():
                walk(item, match.get(unpack(key, {})))
        elif match is not None and isinstance(value, dict) and "tensor" in value:
            matches[value["tensor"]] = match
        elif match is not None and not isinstance(match, torch.Tensor):
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, dict | list) else ():
                walk(item, match)

    walk(data, template)
    return matches


def _torch_constant(name: str, expected_type: type) -> Any:
    """Return torch's dtype or layout of this name. Raise `ValueError` if there is none."""
    if not isinstance(constant := vars(torch).get(name), expected_type):
        raise ValueError(f"torch has no {expected_type.__name__} {name!r}")
    return constant
