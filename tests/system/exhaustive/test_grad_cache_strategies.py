"""Gradient caching under each strategy, against the plain loop.

The representative cases are in tests/unit/train/test_grad_cache.py.
"""

import pytest
import scenarios
from cases.two_towers import assert_error_ends_the_run, assert_towers_match_plain_loop


@pytest.mark.parametrize("micro", [None, 2])
@scenarios.OTHER_SETUPS
def test_gradient_is_that_of_the_global_batch_and_resumes(trainer, workers, strategy, micro):
    assert_towers_match_plain_loop(trainer, workers, strategy, micro)


@pytest.mark.parametrize(
    ("strategy", "split", "part", "rank"),
    [
        ("ddp", "train", "step", 0),
        ("ddp", "valid", "encode", 1),
        ("fsdp", "train", "encode", 1),
        ("fsdp", "valid", "encode", 1),
        ("fsdp", "valid", "step", 0),
    ],
)
def test_error_on_one_rank_does_not_hang(trainer, strategy, split, part, rank):
    assert_error_ends_the_run(trainer, strategy, split, part, rank)
