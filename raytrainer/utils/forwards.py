"""Replaces the `forward` of modules for a while, without changing their classes or hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def replacing_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give each module its function in `forwards` as its `forward`, until the block ends."""
    before = [(vars(module), vars(module).get("forward")) for module in forwards]
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for attributes, own in before:
            del attributes["forward"]
            if own is not None:
                attributes["forward"] = own
