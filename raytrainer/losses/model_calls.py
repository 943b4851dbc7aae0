"""Intercepts a step's calls of the model, so that each can be split by rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.utils.pytree import SCALARS, map_tensors, paths

Tensors = dict[str, torch.Tensor]  # The tensors of a nest, by their paths, in its order.

UNUSED = "unused"  # Before a shared path: that output is right only for the first microbatch.

_MIN_VOCABULARY = 1000


@dataclass
class ModelCall:
    """One call of a module, whose inputs have `rows` rows for each of the batch's samples."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    samples: int
    rows: int

    def whole(self) -> Any:
        return self.function(*self.arguments[0], **self.arguments[1])

    def part(self, start: int, stop: int, shared: Collection[str]) -> Any:
        """Call it on these samples' rows. The arguments at the `shared` paths stay whole."""
        low, high, total = start * self.rows, stop * self.rows, self.samples * self.rows
        sliced = {
            path: tensor[low:high].clone()
            if tensor.shape[:1] == (total,) and f"input{path}" not in shared
            else tensor
            for path, tensor in tensors_of(self.arguments).items()
        }
        args, kwargs = with_tensors(self.arguments, sliced)

        def own(value: Any) -> Any:
            is_column = type(value) is list and len(value) == total
            return value[low:high] if is_column and SCALARS.issuperset(map(type, value)) else value

        return self.function(*map(own, args), **{key: own(each) for key, each in kwargs.items()})

    def shared_paths(self, output: Any) -> list[str]:
        """List the arguments and outputs of the whole call that have no row for each sample."""
        rows = (self.samples * self.rows,)
        inputs = {f"input{path}": t for path, t in tensors_of(self.arguments).items()}
        return [path for path, t in (inputs | tensors_of(output)).items() if t.shape[:1] != rows]


@contextlib.contextmanager
def intercepting(
    modules: Mapping[str, nn.Module], samples: int, handle: Callable[[ModelCall], Any]
) -> Iterator[None]:
    """Have `handle` make each outermost call of these modules that could be split.

    A call whose inputs require a gradient is left alone, as a part of the step.
    """
    originals = {module: vars(module).get("_compiled_call_impl") for module in modules.values()}

    def install(on: bool) -> None:
        for name, module in modules.items():
            vars(module)["_compiled_call_impl"] = partial(call, name) if on else originals[module]

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        module, tensors = modules[name], list(tensors_of((args, kwargs)).values())
        function = originals[module] or module._call_impl
        length = next((len(each) for each in tensors if _has_rows(each, samples)), 0)
        install(False)
        try:
            if not length or any(tensor.requires_grad for tensor in tensors):
                return function(*args, **kwargs)
            return handle(ModelCall(name, function, (args, kwargs), samples, length // samples))
        finally:
            install(True)

    install(True)
    try:
        yield
    finally:
        install(False)


def _has_rows(tensor: torch.Tensor, samples: int) -> bool:
    """Whether its first dimension has one or more rows for each sample, and is not its time."""
    if not tensor.ndim or len(tensor) % samples:
        return False
    return len(tensor) == samples or tensor.shape[1:2] != (samples,)


def callable_modules(
    model: nn.Module, compiled: nn.Module, frozen: Mapping[str, nn.Module]
) -> dict[str, nn.Module]:
    """Name the modules with parameters that a step can call. `compiled` stands for the model."""
    found = dict(model.named_modules(prefix="model")) | {"model": compiled}
    for name, module in frozen.items():
        found |= dict(module.named_modules(prefix=f"frozen[{name!r}]"))
    return {name: each for name, each in found.items() if next(each.parameters(), None) is not None}


def tensors_of(nest: Any) -> Tensors:
    return {path: leaf for path, leaf in paths(nest) if isinstance(leaf, torch.Tensor)}


def with_tensors(nest: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Return the same nest with these tensors at their paths."""
    by_id = {id(own): tensors[path] for path, own in tensors_of(nest).items()}
    return map_tensors(nest, lambda own: by_id.get(id(own), own))


def joined(parts: Sequence[Tensors], shared: Collection[str] = ()) -> Tensors:
    """Concatenate the parts' rows. The first part gives the tensors at the `shared` paths."""
    return {
        path: first if path in shared else torch.cat([part[path] for part in parts])
        for path, first in parts[0].items()
    }


def foreign_object(nest: Any) -> str | None:
    """Name a leaf that is neither a tensor nor a plain value, and so cannot be joined."""
    leaves = ((path, leaf) for path, leaf in paths(nest) if type(leaf) not in SCALARS)
    return next((path for path, leaf in leaves if not isinstance(leaf, torch.Tensor)), None)


def vocabulary_logits(model: nn.Module, output: Any) -> str | None:
    """Name an output that has a language model's logits for each token."""
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding))
    sizes = {table.num_embeddings for table in tables if table.num_embeddings >= _MIN_VOCABULARY}
    found = (path for path, t in tensors_of(output).items() if t.ndim > 2 and t.shape[-1] in sizes)
    return next(found, None)
