"""Splits nested state into JSON and tensors, so that loading it runs no pickled code."""

from __future__ import annotations

import base64
from collections import Counter, deque
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from raytrainer.errors import ConfigError

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def pack(state: Any, where: str = "state") -> tuple[Any, dict[str, torch.Tensor]]:
    """JSON data in which every object is a one-key tag, and the tensors it refers to."""
    tensors: dict[str, torch.Tensor] = {}

    def keep(tensor: torch.Tensor) -> str:
        name = str(len(tensors))
        tensors[name] = tensor.detach()
        return name

    def walk(value: Any, path: str) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return {"number": [value.dtype.name, value.item()]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            if value.is_sparse:
                parts = [keep(value._indices()), keep(value._values())]
                return {"sparse": [*parts, list(value.shape)]}
            return {"tensor": keep(value)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": keep(torch.from_numpy(value.copy()))}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, Fraction):
            return {"fraction": [value.numerator, value.denominator]}
        if isinstance(value, Mapping):
            pairs = [[walk(k, path), walk(v, f"{path}[{k!r}]")] for k, v in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [walk(item, f"{path}[{index}]") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": [items, value.maxlen]}
            tag = next((tag for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), None)
            return {tag: items} if tag else items
        raise ConfigError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. Keep state as "
            "tensors, arrays, numbers, strings and bytes, in lists, tuples, sets and dicts."
        )

    return walk(state, where), tensors


def unpack(data: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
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
                indices, values = tensors[body[0]], tensors[body[1]]
                return torch.sparse_coo_tensor(indices, values, body[2], check_invariants=True)
            case "array":
                return tensors[body].numpy()
            case "number":
                return np.dtype(body[0]).type(body[1])
            case "bytes":
                return base64.b64decode(body)
            case "fraction":
                return Fraction(int(body[0]), int(body[1]))
            case "dict" | "counter":
                found = {walk(key): walk(item) for key, item in body}
                return Counter(found) if tag == "counter" else found
            case "deque":
                return deque(walk(body[0]), body[1])
        return _SEQUENCES[tag](walk(body))

    return walk(data)
