"""Assigns a sequence's tokens to the context peers, so that causal attention costs all the same."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch


@dataclass(frozen=True)
class TokenAssignment:
    """Cuts a sequence into two chunks for each peer, and pairs the earliest with the latest.

    All peers hold equally many tokens. Where the sequence has run out, they hold filler tokens,
    which nothing attends to.

    Attributes:
        length: The number of tokens in the sequence.
        peers: The number of context peers.
        extra: The number of filler tokens that each peer holds besides its chunks.
    """

    length: int
    peers: int
    extra: int = 0

    @property
    def chunk_length(self) -> int:
        """Return the number of tokens in each chunk, including any filler."""
        return -(-self.length // (2 * self.peers))

    @property
    def local_length(self) -> int:
        """Return the number of tokens that each peer holds, including any filler."""
        return 2 * self.chunk_length + self.extra

    def chunks(self, rank: int) -> list[range]:
        """Return the indices in the sequence of a peer's two chunks, without filler."""
        starts = (number * self.chunk_length for number in (rank, 2 * self.peers - 1 - rank))
        return [range(start, min(start + self.chunk_length, self.length)) for start in starts]

    def local_indices(self, rank: int) -> torch.Tensor:
        """Return the index in the sequence of each token of a peer. Filler copies the last."""
        indices = torch.full([self.local_length], self.length - 1, device="cpu")
        for start, chunk in zip((0, self.chunk_length), self.chunks(rank), strict=True):
            indices[start : start + len(chunk)] = chunk.start + torch.arange(
                len(chunk), device="cpu"
            )
        return indices

    @cached_property
    def gathered_indices(self) -> torch.Tensor:
        """Return where each token of the sequence lies once all peers' tokens are concatenated."""
        tokens = torch.arange(self.length, device="cpu")
        chunk, offset = tokens // self.chunk_length, tokens % self.chunk_length
        is_second = chunk >= self.peers
        rank = torch.where(is_second, 2 * self.peers - 1 - chunk, chunk)
        return rank * self.local_length + is_second * self.chunk_length + offset
