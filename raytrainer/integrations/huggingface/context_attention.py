"""Connects context parallelism to transformers' interfaces for attention and for masks.

The model's own mask function decides what each query sees, and its own attention function runs on
each block of queries. So sliding windows, grouped queries and soft-capping need nothing here.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from raytrainer.distributed.context_parallel.assignment import TokenAssignment
from raytrainer.distributed.context_parallel.attention import QueryBlock, SplitMask, attend
from raytrainer.distributed.peer_collectives import PeerAxis

_PREFIX = "context_parallel_"


@dataclass(frozen=True)
class SequenceSplit:
    """Describes how one call of a decoder is split, for the masks that the decoder asks for.

    Attributes:
        packed_positions: The whole sequence's position ids, if they may mark packed documents.
        is_tokenwise: Whether to replace attention with a function of each token alone, for a probe.
    """

    assignment: TokenAssignment
    axis: PeerAxis
    packed_positions: torch.Tensor | None
    is_tokenwise: bool = False


class _TokenwiseMask:
    """Takes the place of the mask in a call whose attention relates no two tokens."""


_current: ContextVar[SequenceSplit | None] = ContextVar("sequence_split", default=None)


@contextlib.contextmanager
def splitting_masks(split: SequenceSplit) -> Iterator[None]:
    """Make the masks that a decoder builds within the block those of a split sequence."""
    token = _current.set(split)
    try:
        yield
    finally:
        _current.reset(token)


def split_implementation(own: str | None) -> str:
    """Return the name of the attention implementation that takes the place of a model's `own`.

    It gives the same results for a sequence that is not split.
    """
    return _register(own if own in ("eager", "sdpa") else "sdpa")


@cache
def _register(kernel_name: str) -> str:
    """Register functions for attention and masks that build on "sdpa" or "eager" attention."""
    from transformers import AttentionInterface, AttentionMaskInterface

    attention = torch.compiler.disable(partial(_attention, kernel_name))
    AttentionInterface.register(name := _PREFIX + kernel_name, attention)
    AttentionMaskInterface.register(name, torch.compiler.disable(partial(_mask, kernel_name)))
    return name


def _mask(kernel_name: str, **arguments: Any) -> Any:
    """Return what a decoder passes to its attention layers as the mask."""
    from transformers import masking_utils

    if (split := _current.get()) is None:
        return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[kernel_name](**arguments)
    if split.is_tokenwise:
        return _TokenwiseMask()
    function, batch_size = arguments["mask_function"], arguments["batch_size"]
    if (positions := split.packed_positions) is not None:
        positions = positions.expand(batch_size, -1)
        if (documents := masking_utils.find_packed_sequence_indices(positions)) is not None:
            if remap := getattr(masking_utils, "remap_positions_for_packed_sequence", None):
                function = remap(function, positions)
            same_document = masking_utils.packed_sequence_mask_function(documents)
            function = masking_utils.and_masks(function, same_document)
    is_real = arguments["attention_mask"]
    rows = torch.arange(batch_size, device=is_real.device).view(-1, 1, 1, 1)

    def allows(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        keys = keys.view(1, 1, 1, -1)
        allowed = function(rows, rows[:1], queries.view(1, 1, -1, 1), keys) & is_real[rows, keys]
        return allowed.expand(batch_size, 1, len(queries), -1)  # type: ignore[no-any-return]

    return SplitMask(allows, split.assignment, split.axis, is_real.device)


def _attention(
    kernel_name: str,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """Return an attention layer's output for this peer's tokens, and no attention weights."""
    # Only a model's own function knows soft-capping and sinks.
    is_eager = kernel_name == "eager" or any(
        options.get(k) is not None for k in ("softcap", "s_aux")
    )
    function = _own_function(module, is_eager)
    if isinstance(attention_mask, _TokenwiseMask):
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        return (value + (query * key).mean(-1, keepdim=True).tanh()).transpose(
            1, 2
        ).contiguous(), None
    if not isinstance(mask := attention_mask, SplitMask):
        if is_eager and kernel_name != "eager":
            mask = _additive(_explicit(mask, query, key), query.dtype)
        return function(module, query, key, value, mask, **options)

    def kernel(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, block: QueryBlock
    ) -> torch.Tensor:
        block_mask: Any
        if block.is_causal and query.is_cuda and len(block.queries) > 1 and not is_eager:
            block_mask = _causal_bias(len(block.queries), len(block.keys))
            if torch.is_autocast_enabled("cuda"):  # This mask picks a kernel before autocast acts.
                dtype = torch.get_autocast_dtype("cuda")
                query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        else:
            block_mask = mask.build(block.queries, block.keys)
            block_mask = _additive(block_mask, query.dtype) if is_eager else block_mask
        if not is_eager and _reads_grouped_keys(query, value, block_mask, options):
            rate, scale = options.get("dropout", 0.0), options.get("scaling")
            return F.scaled_dot_product_attention(
                query, key, value, block_mask, rate, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        return function(module, query, key, value, block_mask, **options)[0]  # type: ignore[no-any-return]

    parameters = [p for p in module.parameters(recurse=False) if p.requires_grad]
    return attend(kernel, mask, (query, key, value), parameters, bool(options.get("dropout"))), None


def _own_function(module: nn.Module, is_eager: bool) -> Callable[..., Any]:
    """Return the eager attention function from a layer's source file, or transformers' SDPA."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if is_eager:
        return sys.modules[type(module).__module__].eager_attention_forward  # type: ignore[no-any-return]
    return ALL_ATTENTION_FUNCTIONS["sdpa"]  # type: ignore[no-any-return]


def _reads_grouped_keys(
    query: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, options: dict[str, Any]
) -> bool:
    """Return whether a fused kernel can serve several query heads from one head's keys.

    Given any mask, transformers would instead copy the whole sequence's keys for each query head.
    """
    if query.shape[1] == value.shape[1] or options.get("position_bias") is not None:
        return False
    fits_flash = query.itemsize == 2 and query.shape[-1] == value.shape[-1] <= 256
    return query.is_cpu or (fits_flash and type(mask) is not torch.Tensor)


def _causal_bias(queries: int, keys: int) -> torch.Tensor:
    """Return `causal_lower_right(queries, keys)`, for which SDPA's fused kernels need no mask.

    That function fails under a dispatch mode, such as the loss probe's. It also allocates 8 bytes
    on the host for each pair of a query and a key.
    """
    from torch.nn.attention.bias import CausalBias, CausalVariant

    bias = torch.Tensor._make_subclass(CausalBias, torch.empty(0, device="cpu"))
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


def _explicit(mask: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Return SDPA's boolean mask, or the causal one that a mask of None stands for."""
    if mask is not None:
        return mask
    queries, keys = query.shape[2], key.shape[2]
    return torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device).tril(
        keys - queries
    )


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the mask that eager attention adds to its scores, given a boolean one."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
