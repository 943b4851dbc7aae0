"""Replaces the `forward` of modules for a while, without changing their classes or hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from raytrainer.errors import ConfigError


class _CopyGuard:
    """Refuses a deep copy of a module, whose replaced `forward` would still run the original."""

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        raise ConfigError(
            "Under context or tensor parallelism, a step cannot copy the model. Copy it in a "
            "callback's hook, or pass a second model as Learner(frozen=...)."
        )


_COPY_GUARD = _CopyGuard()


@contextlib.contextmanager
def replacing_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give each module its function in `forwards` as its `forward`, until the block ends."""
    before = [(vars(module), vars(module).get("forward")) for module in forwards]
    for module, forward in forwards.items():
        vars(module).update(forward=forward, raytrainer_copy_guard=_COPY_GUARD)
    try:
        yield
    finally:
        for attributes, own in before:
            del attributes["forward"]
            attributes.pop("raytrainer_copy_guard", None)
            if own is not None:
                attributes["forward"] = own
