"""Nested state arrives unchanged, and travels only to the ranks that need it."""

import numpy as np
import pytest
import torch
from thread_group import run_ranks

from raytrainer.distributed import state_transfer
from raytrainer.distributed.state_transfer import broadcast_state, gather_state
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import LazyTensor


def varied_state(seed):
    """Return tensors of many types, layouts and sizes, among other values."""
    numbers = torch.rand(6, 5, 4, generator=torch.Generator().manual_seed(seed))
    return {
        "dense": numbers,
        "strided": numbers.permute(2, 0, 1),
        "narrow": [numbers[0].bfloat16(), numbers[1] > 0.5, numbers[:, 0, 0].double()],
        "conjugate": torch.complex(numbers[0], numbers[1]).conj(),
        "scalar": numbers.sum(),
        "single": numbers[:1, 0, 0],
        "empty": torch.zeros(0, 3),
        "sparse": torch.eye(3).to_sparse(),
        "array": np.arange(seed + 1),
        (seed, "key"): ("text", None, seed),
    }


def assert_same(actual, expected):
    (data, tensors), (expected_data, expected_tensors) = map(nested_state.pack, (actual, expected))
    assert data == expected_data
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)


def test_gather_gives_every_ranks_state_to_rank_0_only():
    first, *others = run_ranks(3, lambda group: gather_state(group, varied_state(group.rank)))
    assert others == [[], []]
    assert_same(first, [varied_state(rank) for rank in range(3)])


@pytest.mark.parametrize("chunk_bytes", [16, 48, 200, 1 << 20])
def test_broadcast_splits_and_packs_tensors_and_fills_those_given(monkeypatch, chunk_bytes):
    monkeypatch.setattr(state_transfer, "BUCKET_BYTES", chunk_bytes)
    lazy = torch.arange(60.0).view(3, 20)

    def main(group):
        sent = varied_state(1) | {"lazy": LazyTensor.of(lazy)} if group.rank == 1 else None
        into = {"lazy": torch.zeros(20, 3).t(), "dense": torch.zeros(2), "absent": torch.zeros(1)}
        state = broadcast_state(group, sent, 1, group.rank != 2, into=into)
        assert state is None or state["lazy"] is into["lazy"]
        return state

    *kept, dropped = run_ranks(3, main)
    assert dropped is None
    assert_same(kept, [varied_state(1) | {"lazy": lazy}] * 2)
