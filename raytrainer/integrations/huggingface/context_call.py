"""Runs one call of a transformers decoder on this context peer's tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.context_parallel.assignment import TokenAssignment
from raytrainer.distributed.context_parallel.split_tokens import SplitTokens
from raytrainer.distributed.peer_collectives import PeerAxis
from raytrainer.errors import ConfigError
from raytrainer.integrations.huggingface.context_attention import SequenceSplit, splitting_masks
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.pytree import map_tensors
from raytrainer.utils.seeding import draw_seed, reseed_torch

_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


@dataclass(frozen=True)
class DecoderCall:
    """Holds a decoder, its own `forward`, and the keyword arguments for a whole sequence."""

    decoder: nn.Module
    forward: Callable[..., Any]
    arguments: Mapping[str, Any]

    def __post_init__(self) -> None:
        mask = self.arguments.get("attention_mask")
        if mask is not None and getattr(mask, "shape", None) != self.inputs.shape[:2]:
            raise ConfigError(
                f"context_parallel cannot split a call of {type(self.decoder).__name__} with a "
                "ready-made attention mask, as a multimodal model passes. To pack documents, start "
                "their position_ids at 0 instead of passing a 4D mask."
            )

    @property
    def inputs(self) -> torch.Tensor:
        """Return the call's token ids or embeddings, whose first dimensions are rows and tokens."""
        ids = self.arguments.get("input_ids")
        return self.arguments["inputs_embeds"] if ids is None else ids  # type: ignore[no-any-return]

    def shortened(self, length: int) -> DecoderCall:
        """Return the same call on only the first `length` tokens of the first row."""
        index = torch.arange(min(length, self.inputs.shape[1]), device=self.inputs.device)
        return replace(self, arguments=self._select(self.arguments, index, rows=1))

    def run_unsplit(self, axis: PeerAxis, *, is_tokenwise: bool = False) -> Any:
        """Return the decoder's own output. With `is_tokenwise`, attention relates no two tokens."""
        split = SequenceSplit(TokenAssignment(0, 1), axis, None, is_tokenwise=True)
        with splitting_masks(split) if is_tokenwise else contextlib.nullcontext():
            return self.forward(**{**self.arguments, "use_cache": False})

    def run_split(self, axis: PeerAxis, *, is_tokenwise: bool = False) -> Any:
        """Return the decoder's output, with a `SplitTokens` for each tensor. A collective."""
        (batch_size, length), device = self.inputs.shape[:2], self.inputs.device
        arguments = dict(self.arguments)
        mask, positions = arguments.pop("attention_mask", None), arguments.get("position_ids")
        is_plain = mask is None and positions is not None and positions.ndim == 2
        # Such a rotary embedding looks at the largest position, so every peer must hold that.
        extra = int(any(map(_depends_on_length, self.decoder.modules())))
        assignment = TokenAssignment(length, axis.size, extra)
        split = SequenceSplit(assignment, axis, positions if is_plain else None, is_tokenwise)
        if positions is None:
            positions = arguments["position_ids"] = torch.arange(length, device=device)[None]
        local = self._select(arguments, assignment.local_indices(axis.rank).to(device), batch_size)
        if extra:
            local["position_ids"][..., -1] = positions.max()
        if mask is None:  # Without a mask, the local positions would pass for packed documents.
            mask = torch.ones(batch_size, length, dtype=torch.bool, device=device)
        with splitting_masks(split), _own_random_numbers(axis.rank, device):
            output = self.forward(**local | {"attention_mask": mask, "use_cache": False})
        return map_tensors(output, _joiner(assignment, axis, batch_size))

    def _select(
        self, arguments: Mapping[str, Any], index: torch.Tensor, rows: int
    ) -> dict[str, Any]:
        """Return `arguments` for only the tokens at `index`, in the first `rows` rows."""
        batch_size, length = self.inputs.shape[:2]

        def select(name: str, value: Any) -> Any:
            if not torch.is_tensor(value):
                return value
            if name == "position_ids" and value.ndim == 3:  # Each position has several axes.
                return value[:, :rows, index]
            if value.shape[:2] in ((batch_size, length), (1, length)):
                return value[:rows, index]
            return value

        return {name: select(name, value) for name, value in arguments.items()}


def _depends_on_length(module: nn.Module) -> bool:
    """Return whether a module is a rotary embedding that adapts to the largest position."""
    kinds = vars(module).get("rope_type")
    return kinds is not None and any(kind in str(kinds) for kind in _LENGTH_DEPENDENT_ROPE)


@contextlib.contextmanager
def _own_random_numbers(rank: int, device: torch.device) -> Iterator[None]:
    """Give each peer other dropout masks within the block, and leave their generators alike."""
    seed = draw_seed()
    with accelerator_for(device).fork_rng():
        reseed_torch(seed, rank, device=device)
        yield


def _joiner(
    assignment: TokenAssignment, axis: PeerAxis, batch_size: int
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that turns an output for this peer's tokens into that for all tokens."""
    local_length, count = assignment.local_length, batch_size * assignment.local_length
    ranks, offsets = (
        assignment.gathered_indices // local_length,
        assignment.gathered_indices % local_length,
    )
    rows = ranks * count + torch.arange(batch_size, device="cpu")[:, None] * local_length + offsets

    def join(local: torch.Tensor) -> torch.Tensor:
        if local.shape[:-1] == (batch_size, local_length):
            return SplitTokens.of(local.flatten(0, 1), rows, axis)
        if local.shape[:-1] == (count,):  # A router's logits are flat.
            return SplitTokens.of(local, rows.flatten(), axis)
        raise ConfigError(
            f"context_parallel cannot put together an output of the shape {tuple(local.shape)}, "
            "which is not one vector for each token"
        )

    return join
