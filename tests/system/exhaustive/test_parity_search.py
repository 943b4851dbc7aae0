"""Random settings of workers, strategy and microbatches, against the plain loop.

The representative cases are in tests/unit/train/test_parity.py.
"""

import pytest
from cases.parity import assert_same_bits_on_any_worker_count, assert_setting_matches_plain_loop
from hypothesis import HealthCheck, given, settings, strategies as st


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
