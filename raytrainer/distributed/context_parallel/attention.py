"""Computes attention for one context peer's queries, over all peers' keys and values.

Keys and values are all-gathered for the forward pass, dropped, and all-gathered again for the
backward pass. Queries go in blocks, so that only one block's rows of the mask exist at a time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from raytrainer.distributed.context_parallel.assignment import TokenAssignment
from raytrainer.distributed.peer_collectives import PeerAxis, refuse_double_backward
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.seeding import draw_seed, reseed_torch

_HOST_BLOCK_LENGTH, _DEVICE_BLOCK_LENGTH = 256, 2048
# This takes a block's queries, keys and values as (batch, heads, tokens, features), and its mask.
# It returns (batch, tokens, heads, features).
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, "QueryBlock"], torch.Tensor]


class QueryBlock(NamedTuple):
    """Describes consecutive queries of this peer, and the span of keys that they attend to.

    Attributes:
        local: Where the queries lie among this peer's tokens.
        queries: Their indices in the sequence.
        keys: The indices of the keys, from the first that any query sees to the last.
        is_causal: Whether each query sees just these keys up to its own, which is the last.
    """

    local: slice
    queries: range
    keys: range
    is_causal: bool


@dataclass
class SplitMask:
    """Takes the place of a sequence's attention mask, and builds only the rows that are asked for.

    Attributes:
        allows: Given the indices of queries and of keys, returns a boolean mask of the shape
            (batch, 1, queries, keys).
    """

    allows: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    assignment: TokenAssignment
    axis: PeerAxis
    device: torch.device

    def build(self, queries: range, keys: range) -> torch.Tensor:
        """Return the boolean mask for these queries and keys."""
        return self.allows(
            *(torch.arange(span.start, span.stop, device=self.device) for span in (queries, keys))
        )

    @cached_property
    def gathered_indices(self) -> torch.Tensor:
        """Return the assignment's `gathered_indices` on the device."""
        return self.assignment.gathered_indices.to(self.device)

    @cached_property
    def blocks(self) -> list[QueryBlock]:
        """Return this peer's blocks of queries. On a GPU, the first call waits for the device."""
        step = _HOST_BLOCK_LENGTH if self.device.type == "cpu" else _DEVICE_BLOCK_LENGTH
        chunks, spans = self.assignment.chunks(self.axis.rank), []
        for offset, chunk in zip((0, self.assignment.chunk_length), chunks, strict=True):
            for start in range(0, len(chunk), step):
                queries = chunk[start : start + step]
                spans.append((slice(offset + start, offset + start + len(queries)), queries))
        summaries = [self._summarize(queries) for _, queries in spans]
        return [
            QueryBlock(local, queries, range(first, last + 1), bool(is_causal))
            for (local, queries), (first, last, is_causal) in zip(
                spans, torch.stack(summaries).tolist() if spans else [], strict=True
            )
        ]

    def _summarize(self, queries: range) -> torch.Tensor:
        """Return the first and last key that these queries need, and whether they are causal."""
        mask = self.build(queries, range(self.assignment.length))
        keys = torch.arange(mask.shape[-1], device=self.device)
        rows = keys[queries.start : queries.stop]
        is_needed = mask.flatten(0, -2).any(0) | (keys == rows[-1])
        first, last = keys.where(is_needed, len(keys)).min(), keys.where(is_needed, 0).max()
        is_causal = (mask == ((keys >= first) & (keys <= rows[:, None]))).all()
        return torch.stack([first, last, (is_causal & (first <= rows[0])).long()])


def attend(
    kernel: Kernel,
    mask: SplitMask,
    inputs: Sequence[torch.Tensor],
    parameters: Sequence[torch.Tensor],
    has_dropout: bool,
) -> torch.Tensor:
    """Return the attention output for this peer's tokens. This is a collective.

    `inputs` are this peer's queries, keys and values. `parameters` are any trained tensors that
    `kernel` uses besides, such as attention sinks.
    """
    seed = draw_seed() if has_dropout else None
    attention = _BlockedAttention(kernel, mask, seed, inputs[0].device.type)
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in (*inputs, *parameters))):
        return attention.forward(*inputs)
    mask.axis.note_collective()
    return _Attention.apply(attention, *inputs, *parameters)  # type: ignore[no-any-return, no-untyped-call]


class _BlockedAttention:
    """Runs a kernel on each block of queries, in the forward pass and again for its gradients."""

    def __init__(self, kernel: Kernel, mask: SplitMask, seed: int | None, device_type: str) -> None:
        self._kernel, self._mask, self._seed = kernel, mask, seed
        self._autocast = {
            "device_type": device_type,
            "dtype": torch.get_autocast_dtype(device_type),
            "enabled": torch.is_autocast_enabled(device_type),
        }

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Return the output for this peer's queries, with zeros for filler tokens."""
        keys, values = self._all_gather(key), self._all_gather(value)
        dtype: Any = self._autocast["dtype"] if self._autocast["enabled"] else query.dtype
        batch, heads, length, _ = query.shape
        output = query.new_zeros(batch, length, heads, value.shape[-1], dtype=dtype)
        for block in self._mask.blocks:
            with self._as_in_forward(block):
                output[:, block.local] = self._kernel(*_parts(block, query, keys, values), block)
        return output

    def backward(
        self, gradient: torch.Tensor, inputs: Sequence[torch.Tensor], parameters: Sequence[Any]
    ) -> list[torch.Tensor]:
        """Return the gradients of this peer's queries, keys and values, and of `parameters`."""
        query, keys, values = inputs[0].detach(), *map(self._all_gather, inputs[1:])
        totals = [
            torch.zeros_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
            for tensor in (query, keys, values, *parameters)
        ]
        for block in self._mask.blocks:
            parts = [part.detach().requires_grad_() for part in _parts(block, query, keys, values)]
            with torch.enable_grad(), self._as_in_forward(block):
                output = self._kernel(parts[0], parts[1], parts[2], block)
            terms = torch.autograd.grad(
                output,
                [*parts, *parameters],
                gradient[:, block.local].to(output.dtype),
                materialize_grads=True,
            )
            for total, term in zip((*_parts(block, *totals[:3]), *totals[3:]), terms, strict=True):
                total.add_(term)
            del terms, term  # Each may be as long as the sequence, and the next block has its own.
        del keys, values
        for number in (1, 2):
            totals[number] = self._reduce_scatter(totals[number])
        return totals

    def _all_gather(self, local: torch.Tensor) -> torch.Tensor:
        """Return the keys or values of the whole sequence, in its order."""
        assignment = self._mask.assignment
        length = assignment.peers * assignment.local_length
        tokens = self._mask.axis.all_gather(local.detach().movedim(2, 0), 0, length)
        return tokens[self._mask.gathered_indices].movedim(0, 2)

    def _reduce_scatter(self, whole: torch.Tensor) -> torch.Tensor:
        """Return the gradient of this peer's keys or values, summed over all peers' queries."""
        assignment, tokens = self._mask.assignment, whole.movedim(2, 0)
        by_peer = tokens.new_zeros(assignment.peers * assignment.local_length, *tokens.shape[1:])
        by_peer[self._mask.gathered_indices] = tokens
        return self._mask.axis.reduce_scatter(by_peer, 0).movedim(0, 2)

    @contextlib.contextmanager
    def _as_in_forward(self, block: QueryBlock) -> Iterator[None]:
        """Give both passes over a block the same autocast state and the same dropout."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast(**self._autocast))  # type: ignore[arg-type]
            if self._seed is not None:
                stack.enter_context(accelerator_for(self._mask.device).fork_rng())
                reseed_torch(self._seed, block.queries.start, device=self._mask.device)
            yield


class _Attention(torch.autograd.Function):
    """Keeps only this peer's queries, keys and values for the backward pass."""

    @staticmethod
    def forward(ctx: Any, attention: _BlockedAttention, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.attention, ctx.parameters = attention, tensors[3:]
        ctx.save_for_backward(*tensors[:3])
        return attention.forward(*tensors[:3])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        refuse_double_backward()
        return None, *ctx.attention.backward(gradient, ctx.saved_tensors, ctx.parameters)


def _parts(
    block: QueryBlock, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return views of a block's queries, and of the keys and values that they attend to."""
    span = slice(block.keys.start, block.keys.stop)
    return query[:, :, block.local], keys[:, :, span], values[:, :, span]
