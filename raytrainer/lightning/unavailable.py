"""Defines a stand-in for a value that workers cannot give as one process would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from raytrainer.errors import ConfigError

_TAG = "raytrainer.unavailable"
_OPERATORS = """
    add sub mul matmul truediv floordiv mod pow and or xor radd rsub rmul rmatmul rtruediv rfloordiv
    rmod rpow rand ror rxor neg abs invert lt le gt ge eq ne bool int float index round len iter
    getitem setitem contains call format array
"""


class UnavailableValueError(ConfigError, AttributeError):
    """Says why a value cannot be used. `hasattr` takes it for a missing attribute."""


class Unavailable:
    """Raises a `ConfigError` with its reason when it is used in any way.

    A module that never uses the value is thus not refused.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ConfigError(self.reason)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnavailableValueError(vars(self).get("reason", name))

    def __repr__(self) -> str:
        return f"<unavailable: {self.reason}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pending = [*args, *(kwargs or {}).values()]
        while not isinstance(value := pending.pop(), Unavailable):
            pending += value if isinstance(value, list | tuple) else ()
        value._refuse()


for _name in _OPERATORS.split():
    setattr(Unavailable, f"__{_name}__", Unavailable._refuse)


def to_storable(value: Any, where: str) -> Any:
    """Return a value in the form that a checkpoint can hold, for `from_storable` to read.

    Any part of it that cannot be held becomes unavailable. `where` names the value in that error.
    """
    if value is None or isinstance(value, bool | int | float | str | bytes | torch.Tensor):
        return value
    if isinstance(value, Unavailable):
        return _TAG, value.reason
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value
    if type(value) in (list, tuple, set):
        return type(value)(to_storable(item, where) for item in value)
    if isinstance(value, Mapping) and all(isinstance(key, int | str | tuple) for key in value):
        return {key: to_storable(item, where) for key, item in value.items()}
    reason = (
        f"{where} holds a {type(value).__name__}, which cannot be sent to other workers or saved. "
        "Keep tensors, arrays, numbers and strings, in lists, tuples and dicts."
    )
    return _TAG, reason


def from_storable(value: Any) -> Any:
    """Return the value that `to_storable` was given, with stand-ins for the unavailable parts."""
    if is_marked_unavailable(value):
        return Unavailable(value[1])
    if type(value) in (list, tuple):
        return type(value)(map(from_storable, value))
    if type(value) is dict:
        return {key: from_storable(item) for key, item in value.items()}
    return value


def is_marked_unavailable(value: Any) -> bool:
    """Return whether a part of `to_storable`'s result stands for an unavailable value."""
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == _TAG
