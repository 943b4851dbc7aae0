"""Counts of the host exchanges, their bytes and their hops, at 16 and 64 ranks against 4.

The representative cases are in tests/unit/distributed/test_scale.py.
"""

import pytest
from cases import scale

import raytrainer as rt

LARGE = pytest.mark.parametrize(("workers", "ranks_per_machine"), [(16, 4), (64, 8)])


@LARGE
@pytest.mark.parametrize("name", scale.SETTINGS)
def test_step_validation_and_save_do_not_grow_with_the_ranks(
    trainer, name, workers, ranks_per_machine
):
    scale.assert_costs_do_not_grow(trainer, name, workers, ranks_per_machine)


def test_under_fsdp_only_a_callback_with_on_step_end_adds_exchanges(trainer):
    with_hook = scale.count_run(trainer, 4, 2, strategy="fsdp")
    without = scale.count_run(trainer, 4, 2, strategy="fsdp", callbacks=[rt.Callback()])
    assert (with_hook.quiet_step().exchanges, without.quiet_step().exchanges) == (2, 1)


def test_running_statistics_are_in_the_step_status(trainer):
    scale.assert_running_statistics_are_in_the_status(trainer, 16, 4)


def test_global_batch_norm_has_fixed_rounds(trainer):
    scale.assert_global_batch_norm_has_fixed_rounds(trainer, 16, 4)
