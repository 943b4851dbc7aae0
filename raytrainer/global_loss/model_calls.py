"""Intercepts a step's calls of the model, so that each call can be split by rows.

A tensor's path is its place in the nested arguments or outputs. A path is "shared" if its tensor
does not have rows for each sample, and so is neither sliced nor concatenated.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.utils.pytree import SCALARS, leaves_with_paths, map_tensors

Tensors = dict[str, torch.Tensor]  # The tensors of a nested value, by path, in order.

# This prefix on a shared path marks an output that is right only for the first microbatch.
UNUSED = "unused"

_MIN_VOCABULARY = 1000  # A smaller embedding table is not taken for a vocabulary.


@dataclass
class ModelCall:
    """Holds one intercepted call of a module, whose inputs have `rows` rows for each sample."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    samples: int
    rows: int

    def run_unsplit(self) -> Any:
        """Run the module on all samples, with the intercepted call's original arguments."""
        return self.function(*self.arguments[0], **self.arguments[1])

    def run_slice(self, start: int, stop: int, shared: Collection[str]) -> Any:
        """Run the module on samples `start` to `stop`, without slicing `shared` arguments."""
        low, high, total = start * self.rows, stop * self.rows, self.samples * self.rows
        sliced = {
            path: tensor[low:high].clone()
            if tensor.shape[:1] == (total,) and f"input{path}" not in shared
            else tensor
            for path, tensor in tensors_by_path(self.arguments).items()
        }
        args, kwargs = replace_tensors(self.arguments, sliced)

        def slice_list(value: Any) -> Any:
            is_column = type(value) is list and len(value) == total
            return value[low:high] if is_column and SCALARS.issuperset(map(type, value)) else value

        return self.function(
            *map(slice_list, args), **{key: slice_list(value) for key, value in kwargs.items()}
        )

    def shared_paths(self, output: Any) -> list[str]:
        """List the paths of the arguments and outputs that do not have rows for each sample."""
        rows = (self.samples * self.rows,)
        inputs = {f"input{path}": t for path, t in tensors_by_path(self.arguments).items()}
        return [
            path for path, t in (inputs | tensors_by_path(output)).items() if t.shape[:1] != rows
        ]


@contextlib.contextmanager
def intercept_calls(
    modules: Mapping[str, nn.Module], samples: int, handle: Callable[[ModelCall], Any]
) -> Iterator[None]:
    """Within the context, hand calls of these modules to `handle`, which may split them by sample.

    Only outermost calls whose inputs have rows for each sample are handed over. A call whose inputs
    require a gradient is left alone, as a part of the step.
    """
    originals = {module: vars(module).get("_compiled_call_impl") for module in modules.values()}

    def install(enabled: bool) -> None:
        for name, module in modules.items():
            vars(module)["_compiled_call_impl"] = (
                partial(call, name) if enabled else originals[module]
            )

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        module, tensors = modules[name], list(tensors_by_path((args, kwargs)).values())
        function = originals[module] or module._call_impl
        length = next((len(tensor) for tensor in tensors if _has_rows(tensor, samples)), 0)
        install(enabled=False)
        try:
            if not length or any(tensor.requires_grad for tensor in tensors):
                return function(*args, **kwargs)
            return handle(ModelCall(name, function, (args, kwargs), samples, length // samples))
        finally:
            install(enabled=True)

    install(enabled=True)
    try:
        yield
    finally:
        install(enabled=False)


def _has_rows(tensor: torch.Tensor, samples: int) -> bool:
    """Return whether a tensor's first axis has rows for each sample, and is not a time axis."""
    if not tensor.ndim or len(tensor) % samples:
        return False
    return len(tensor) == samples or tensor.shape[1:2] != (samples,)


def callable_modules(
    model: nn.Module, compiled: nn.Module, frozen: Mapping[str, nn.Module]
) -> dict[str, nn.Module]:
    """Return, by name, the modules with parameters that a step can call.

    `compiled` takes the place of the model itself.
    """
    modules = dict(model.named_modules(prefix="model")) | {"model": compiled}
    for name, module in frozen.items():
        modules |= dict(module.named_modules(prefix=f"frozen[{name!r}]"))
    return {
        name: candidate
        for name, candidate in modules.items()
        if next(candidate.parameters(), None) is not None
    }


def tensors_by_path(nested: Any) -> Tensors:
    """Return the tensors of a nested value, keyed by their paths."""
    return {
        path: leaf for path, leaf in leaves_with_paths(nested) if isinstance(leaf, torch.Tensor)
    }


def replace_tensors(nested: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Return a copy of a nested value with `tensors` in place of those at the same paths."""
    by_id = {id(tensor): tensors[path] for path, tensor in tensors_by_path(nested).items()}
    return map_tensors(nested, lambda tensor: by_id.get(id(tensor), tensor))


def concatenate_rows(parts: Sequence[Tensors], shared: Collection[str] = ()) -> Tensors:
    """Concatenate the microbatches' tensors along dimension 0, path by path.

    The tensors at the `shared` paths are taken from the first microbatch alone.
    """
    return {
        path: first if path in shared else torch.cat([part[path] for part in parts])
        for path, first in parts[0].items()
    }


def find_unsupported_leaf(nested: Any) -> str | None:
    """Return the path of a leaf that is neither a tensor nor a scalar, or None.

    Such a leaf cannot be concatenated.
    """
    leaves = ((path, leaf) for path, leaf in leaves_with_paths(nested) if type(leaf) not in SCALARS)
    return next((path for path, leaf in leaves if not isinstance(leaf, torch.Tensor)), None)


def find_vocabulary_logits(model: nn.Module, output: Any) -> str | None:
    """Return the path of an output that holds a language model's per-token logits, or None."""
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    sizes = {table.num_embeddings for table in tables if table.num_embeddings >= _MIN_VOCABULARY}
    matches = (
        path for path, t in tensors_by_path(output).items() if t.ndim > 2 and t.shape[-1] in sizes
    )
    return next(matches, None)
