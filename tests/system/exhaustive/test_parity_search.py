"""Random settings of workers, strategy and microbatches, against the plain loop.

The representative cases are in tests/unit/train/test_parity.py.
"""

import helpers
import pytest
import torch
from cases.parity import assert_same_bits_on_any_worker_count, assert_setting_matches_plain_loop
from hypothesis import HealthCheck, given, settings, strategies as st
from torch import nn


@settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    weights=st.lists(st.sampled_from([0.5, 1.0, 3.0, 40.0]), min_size=1, max_size=30),
    batch_size=st.integers(1, 9),
    accumulation=st.integers(1, 4),
    micro=st.none() | st.integers(1, 4),
    workers=st.integers(0, 4),
    strategy=st.sampled_from(["ddp", "zero1", "main", "fsdp"]),
    deterministic=st.booleans(),
)
def test_weighted_loss_and_metrics_match_the_plain_loop(
    trainer, weights, batch_size, accumulation, micro, workers, strategy, deterministic
):
    assert_setting_matches_plain_loop(
        trainer, weights, batch_size, accumulation, micro, workers, strategy, deterministic
    )


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_deterministic_gives_the_same_bits_on_any_worker_count(trainer, strategy):
    assert_same_bits_on_any_worker_count(trainer, strategy, range(5))


@pytest.mark.parametrize("shared", ["1", "0"])
def test_zero1_broadcasts_weights_of_any_size_layout_and_dtype(trainer, monkeypatch, shared):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.transposed = nn.Parameter(torch.randn(6, 4).T)
            self.wide = nn.Linear(6, 100_001)
            self.tail = nn.Linear(3, 2).double()

        def forward(self, inputs):
            return self.tail(self.wide(inputs @ self.transposed)[:, ::50_000].double()).float()

    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", shared)
    learner = helpers.learner(model=Mixed, optimizer=helpers.adamw, micro_batch_size=1)
    single, sharded = (
        trainer(workers=workers, strategy=strategy, deterministic=True).fit(
            learner, helpers.loader()
        )
        for workers, strategy in ((0, "ddp"), (3, "zero1"))
    )
    helpers.assert_same_bits(sharded.model, single.model)
