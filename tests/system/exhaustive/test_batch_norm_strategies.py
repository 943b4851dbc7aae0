"""Global BatchNorm under each strategy and compiled, against the plain loop.

The representative cases are in tests/unit/distributed/test_batch_norm.py.
"""

import pytest
from cases.batch_norm import (
    assert_checkpointing_matches_plain_loop,
    assert_encode_matches_plain_loop,
    assert_error_between_layers_ends_the_run,
    assert_every_kind_matches_plain_loop,
    assert_matches_plain_loop,
    float64_data,
)

import raytrainer as rt


@pytest.mark.parametrize("strategy", ["zero1", "main", "fsdp", rt.FSDP(replicas=2)], ids=str)
def test_every_kind_matches_the_plain_loop_with_uneven_and_idle_ranks(trainer, strategy):
    assert_every_kind_matches_plain_loop(trainer, strategy)


@pytest.mark.parametrize("strategy", ["fsdp"])
def test_checkpointed_block_called_twice_reuses_the_statistics_of_each_call(trainer, strategy):
    assert_checkpointing_matches_plain_loop(trainer, strategy)


def test_compiled_model_matches_the_plain_loop(trainer):
    assert_matches_plain_loop(
        trainer, float64_data(), {"compile": {"backend": "aot_eager"}}, settings={"workers": 2}
    )


@pytest.mark.parametrize("strategy", ["fsdp"])
def test_encode_and_step_each_see_the_global_batch(trainer, strategy):
    assert_encode_matches_plain_loop(trainer, strategy)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_error_between_two_batch_norm_layers_does_not_hang_under_fsdp(trainer, backward):
    assert_error_between_layers_ends_the_run(trainer, "fsdp", backward)
