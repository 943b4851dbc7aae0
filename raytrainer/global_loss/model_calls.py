"""Intercepts the step function's calls of the model, to split each call into microbatches.

A tensor's path is its place in the nested arguments or outputs. A path is "shared" if its tensor's
dimension 0 does not run over the samples, so that the tensor is neither sliced nor concatenated.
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
    """Holds one intercepted call of a module, which can be run on all samples or on a slice.

    Along dimension 0, its inputs have `rows` consecutive entries for each of the `samples` samples.
    """

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    samples: int
    rows: int

    def run_unsplit(self) -> Any:
        """Run the module on all samples, with the intercepted call's original arguments."""
        return self.function(*self.arguments[0], **self.arguments[1])

    def run_slice(self, start: int, stop: int, shared: Collection[str]) -> Any:
        """Run the module on samples `start` to `stop` of the intercepted call's arguments.

        `shared` names the tensor arguments that are passed whole, by their paths in the nested
        arguments.
        """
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
        """List the call's input and output tensors whose dimension 0 is not the batch dimension.

        Each is given by its path in the nested arguments or in `output`.
        """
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

    A call is handed over only if it is not nested in another call of these modules, and an input's
    dimension 0 is a multiple of `samples`. A call with an input that requires a gradient runs
    unchanged, as a part of the user's step function.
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


def is_intercepted(model: nn.Module) -> bool:
    """Return whether `intercept_calls` is in force, so that calls may return detached outputs."""
    return any(isinstance(vars(m).get("_compiled_call_impl"), partial) for m in model.modules())


def _has_rows(tensor: torch.Tensor, samples: int) -> bool:
    """Return whether a tensor's dimension 0 looks like the batch dimension of `samples` samples.

    Its length must be a multiple of `samples`. A longer one is taken for a time dimension instead
    if dimension 1 has length `samples`.
    """
    if not tensor.ndim or len(tensor) % samples:
        return False
    return len(tensor) == samples or tensor.shape[1:2] != (samples,)


def callable_modules(
    model: nn.Module, compiled: nn.Module, frozen: Mapping[str, nn.Module]
) -> dict[str, nn.Module]:
    """Return, by name, the modules with parameters that the user's step function can call.

    They are the model, the auxiliary `frozen` modules, and all their submodules. `compiled` takes
    the place of the model itself.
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
    """Return the tensors in nested containers, each keyed by the keys and indices that reach it."""
    return {
        path: leaf for path, leaf in leaves_with_paths(nested) if isinstance(leaf, torch.Tensor)
    }


def replace_tensors(nested: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Return a copy of nested containers in which each tensor is replaced by one from `tensors`.

    `tensors` is keyed by position in `nested`, as the result of `tensors_by_path` is.
    """
    by_id = {id(tensor): tensors[path] for path, tensor in tensors_by_path(nested).items()}
    return map_tensors(nested, lambda tensor: by_id.get(id(tensor), tensor))


def concatenate_rows(parts: Sequence[Tensors], shared: Collection[str] = ()) -> Tensors:
    """Concatenate the microbatches' tensors along dimension 0, key by key.

    `parts` has a dict of tensors for each microbatch. For the keys in `shared`, the first
    microbatch's tensor is taken alone.
    """
    return {
        path: first if path in shared else torch.cat([part[path] for part in parts])
        for path, first in parts[0].items()
    }


def find_unsupported_leaf(nested: Any) -> str | None:
    """Find an item in a nested model output that cannot be concatenated across microbatches.

    That is any item other than a tensor or a scalar. Return its path of keys and indices, or None.
    """
    leaves = ((path, leaf) for path, leaf in leaves_with_paths(nested) if type(leaf) not in SCALARS)
    return next((path for path, leaf in leaves if not isinstance(leaf, torch.Tensor)), None)


def find_vocabulary_logits(model: nn.Module, output: Any) -> str | None:
    """Find a language model's per-token logits in its nested `output`.

    Logits are a tensor of at least three dimensions whose last dimension is the size of a large
    embedding table in `model`. Return the path of keys and indices to that tensor, or None if
    `output` has no such tensor.
    """
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    sizes = {table.num_embeddings for table in tables if table.num_embeddings >= _MIN_VOCABULARY}
    matches = (
        path for path, t in tensors_by_path(output).items() if t.ndim > 2 and t.shape[-1] in sizes
    )
    return next(matches, None)
