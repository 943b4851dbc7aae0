"""Keeps the documents of a packed row from attending to each other in a transformers model.

A packed row holds several documents, and its position ids start again at each. transformers keeps
them apart only in a call without a cache and without a padding mask, and only in some
architectures. So each such call is rewritten, and each model is tested once.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from raytrainer.errors import ConfigError
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.pytree import leaves_with_paths, map_tensors

_BOUNDARY_ARGUMENTS = ("position_ids", "seq_idx", "cu_seq_lens_q")
_TEST_LENGTH = 3  # The tokens in each document of the test. Short ones show a leak most clearly.
# For each model, whether it keeps documents apart in each kind of call that was tested.
_test_results: WeakKeyDictionary[nn.Module, dict[Any, bool]] = WeakKeyDictionary()
_guarded: ContextVar[Sequence[nn.Module]] = ContextVar("guarded", default=())


class PackedCallGuard:
    """Keeps packed documents apart in a step function's calls of transformers and PEFT models.

    Args:
        roots: The modules that a step function can reach. They may be compiled, and may contain
            such models or none.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = dict.fromkeys(module for root in roots for module in root.modules())
        self.models = list(filter(_is_transformers_model, modules))
        self._compiled_wrappers = [
            module
            for module in modules
            if hasattr(module, "_orig_mod") and module not in self.models
        ]

    @property
    def tests_run(self) -> int:
        """The number of tests so far, each of which has run extra forward passes of a model."""
        return sum(len(_test_results.get(model, ())) for model in self.models)

    def forget_tests(self) -> None:
        """Have each model tested again at its next packed call."""
        for model in self.models:
            _test_results.pop(model, None)

    @contextlib.contextmanager
    def guarding(self, batch: Any) -> Iterator[None]:
        """Within the block, intercept every call of the models that is not nested in another."""
        originals = {model: vars(model).get("_compiled_call_impl") for model in self.models}

        def install(enabled: bool) -> None:
            for model, original in originals.items():
                vars(model)["_compiled_call_impl"] = partial(call, model) if enabled else original

        def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            function = originals[model] or model._call_impl
            install(enabled=False)
            try:
                if len(args) > 1:  # The position ids may be among them.
                    names = _positional_names(model)
                    if len(args) <= len(names):
                        named = dict(zip(names, args, strict=False)) | kwargs
                        if named.get("position_ids") is not None:
                            args, kwargs = (), named
                return _call_apart(model, partial(function, *args), kwargs)
            finally:
                install(enabled=True)

        # A call from within compiled code cannot be intercepted.
        is_hidden = (
            self._compiled_wrappers and isinstance(batch, Mapping) and "position_ids" in batch
        )
        with without_cache(*self.models if is_hidden else ()):
            install(enabled=True)
            token = _guarded.set(self.models)
            try:
                yield
            finally:
                _guarded.reset(token)
                install(enabled=False)


def call_model(model: Any, arguments: Mapping[str, Any]) -> Any:
    """Return `model(**arguments)`, keeping packed documents apart also outside of a trainer."""
    if model in _guarded.get() or not _is_transformers_model(model):
        return model(**arguments)
    return _call_apart(model, model, arguments)


def _call_apart(model: Any, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Return `function(**arguments)`, a call of `model`, with any packed documents kept apart.

    Raises:
        ConfigError: If a row holds several documents, and the model cannot keep them apart.
    """
    mask = arguments.get("attention_mask")
    takes_ids = getattr(model, "main_input_name", None) == "input_ids"
    positions = _positions_of(arguments) if takes_ids else None
    if positions is None or arguments.get("past_key_values") is not None:
        return function(**arguments)
    if mask is not None and getattr(mask, "shape", ())[1:] != positions.shape[1:]:  # A 4D mask.
        return function(**arguments)
    given = tuple(name for name in _BOUNDARY_ARGUMENTS[1:] if arguments.get(name) is not None)
    kind = min(len(positions), 2), given
    results = _test_results.setdefault(_uncompiled(model), {})
    is_uncached = not (arguments.get("use_cache") or _configs_with_cache(model))
    if results.get(kind) and is_uncached and mask is None:  # This saves a device sync.
        return function(**{**arguments, "position_ids": positions})
    if mask is not None and mask.shape != positions.shape:
        positions = positions.expand_as(mask)
    is_real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask != 0
    first = positions.masked_fill(~is_real, torch.iinfo(positions.dtype).max).min()
    is_start, continues = is_real & (positions == first), is_real & (positions != first)
    is_packed = (is_start & (is_real.cumsum(1) > 1)).any()
    if not given:  # Positions that never advance only tell the model to ignore the tokens' order.
        is_packed &= continues.any()
    if not is_packed:
        return function(**arguments)
    if mask is not None and continues[:, 1:][~is_real[:, :-1]].any():
        raise ConfigError(
            "A row of the batch is packed with several documents, and its attention_mask hides a "
            "part of one. Mask only the padding, or pass a 4D attention_mask."
        )
    with without_cache(model):
        if kind not in results:
            results[kind] = _keeps_documents_apart(model, first, *kind)
        if not results[kind]:
            raise ConfigError(
                f"A row of the batch is packed with several documents, but {_name_of(model)} lets "
                "them affect each other, whatever their position_ids. Pad each document to a row "
                "of its own instead, as DataCollatorForSeq2Seq does. If they are meant to affect "
                "each other, pass a 4D attention_mask, or positions that do not start again."
            )
        # In place of the mask, each padding token becomes a document of its own.
        rewritten = {**arguments, "position_ids": positions.where(is_real, first)}
        rewritten.pop("attention_mask", None)
        rewritten.pop("use_cache", None)
        return function(**rewritten)


@contextlib.contextmanager
def without_cache(*models: Any) -> Iterator[None]:
    """Within the block, turn off the key-value cache in the models' configs, as `Trainer` does."""
    with contextlib.ExitStack() as undo:
        for model in models:
            for config in _configs_with_cache(model):
                undo.callback(setattr, config, "use_cache", config.use_cache)
                config.use_cache = False
        yield


def _configs_with_cache(model: Any) -> list[Any]:
    """Return those of a model's config and its nested configs that turn the cache on."""
    configs = [getattr(model, "config", None)]
    for config in configs:
        configs += (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    return [config for config in configs if getattr(config, "use_cache", False)]


def _is_transformers_model(module: Any) -> bool:
    """Return whether a module is a transformers or PEFT model, or a compiled one."""
    places = ("transformers.modeling_utils", "PreTrainedModel"), ("peft", "PeftModel")
    classes = tuple(filter(None, (getattr(sys.modules.get(m), name, None) for m, name in places)))
    return bool(classes) and isinstance(_uncompiled(module), classes)


def _uncompiled(model: Any) -> Any:
    """Return the module that `torch.compile` has wrapped in `model`, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def _name_of(model: Any) -> str:
    """Return the class name of a model, without the wrappers of `torch.compile` and PEFT."""
    model = _uncompiled(model)
    return type(model.get_base_model() if hasattr(model, "get_base_model") else model).__name__


def _positional_names(model: Any) -> list[str]:
    """Return the names of the arguments that a model takes both by position and by keyword."""
    parameters = inspect.signature(_uncompiled(model).forward).parameters.values()
    return [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]


def _positions_of(arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """Return a call's position ids, or derive them from its other marks of document boundaries.

    The result is None if there are neither, or if the ids are not one integer for each token.
    """
    positions, documents, offsets = map(arguments.get, _BOUNDARY_ARGUMENTS)
    if positions is not None:
        is_plain = torch.is_tensor(positions) and not positions.is_floating_point()
        return positions if is_plain and positions.ndim == 2 else None
    if documents is None and offsets is not None:
        tokens = torch.arange(int(offsets[-1]), device=offsets.device, dtype=offsets.dtype)
        documents = torch.bucketize(tokens, offsets, right=True)[None]
    if documents is None:
        return None
    index = torch.arange(documents.shape[1], device=documents.device)
    is_start = documents.diff(prepend=documents[:, :1]) != 0
    return index - (index * is_start).cummax(1).values  # type: ignore[no-any-return]


def _keeps_documents_apart(
    model: Any, first: torch.Tensor, rows: int, given: tuple[str, ...]
) -> bool:
    """Test whether a document's outputs stay the same when its neighbours in a packed row change.

    `first` is a document's first position id, and `given` names the other marks of boundaries that
    the real call has. Other neighbours also change the shapes in an expert layer, and with them the
    rounding. So that comparison is loose, and a close one is made with the neighbours swapped.
    """
    model, device, length = _uncompiled(model), first.device, _TEST_LENGTH
    if getattr(model.config, "is_encoder_decoder", False):
        return False
    index = torch.arange(3 * length, device="cpu")
    arguments: dict[str, Any] = {"position_ids": (int(first) + index % length).repeat(rows, 1)}
    if "seq_idx" in given:
        arguments["seq_idx"] = (index // length).int().repeat(rows, 1)
    if "cu_seq_lens_q" in given:
        offsets = torch.arange(3 * rows + 1, device="cpu", dtype=torch.int32) * length
        for side in "qk":
            arguments |= {f"cu_seq_lens_{side}": offsets, f"max_length_{side}": length}
    vocabulary = model.config.get_text_config().vocab_size
    left, middle, right = ((index + 1) * vocabulary // (len(index) + 2)).split(length)

    def run(*documents: torch.Tensor) -> torch.Tensor | None:
        inputs = arguments | {"input_ids": torch.cat(documents).repeat(rows, 1)}
        output = model(**map_tensors(inputs, lambda tensor: tensor.to(device)))
        tensors = (leaf for _, leaf in leaves_with_paths(output) if torch.is_tensor(leaf))
        by_token = (t for t in tensors if t.ndim > 2 and t.shape[:2] == (rows, len(index)))
        return next((tensor.float().nan_to_num(0, 0, 0) for tensor in by_token), None)

    with contextlib.ExitStack() as undo, torch.no_grad(), accelerator_for(device).fork_rng():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        base = run(left, middle, right)
        swapped, replaced = run(right, middle, left), run(right, middle, right)
    if base is None or swapped is None or replaced is None:
        return False
    is_half = torch.is_autocast_enabled(device.type) or model.dtype.itemsize < 4
    has_experts = any("expert" in name for name, _ in model.named_parameters())
    close, loose = (2e-4, 0.2) if is_half else (1e-5, 0.02)
    loose = loose if has_experts else close
    change = (replaced - base)[:, :length].norm()
    gaps = [(other - base)[:, length:-length].norm() for other in (swapped, replaced)]
    return bool(gaps[0] <= close * change and gaps[1] <= loose * change)
