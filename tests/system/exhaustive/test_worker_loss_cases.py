"""Kills of workers on other ranks, under other strategies, and in a retention rule.

The oracle is the same run without the fault. The representative cases are in
tests/unit/runtime/test_worker_loss.py and tests/unit/distributed/test_thread_group.py.
"""

import fault_injection
import helpers
import pytest
import recovery_checks
from cases.worker_loss import assert_kill_leaves_this_process_unchanged
from ray.train import ScalingConfig
from recovery_checks import WRITE, assert_matches_single_process, deterministic_fit

import raytrainer as rt


def test_survivors_of_rank_1_repeat_only_the_interrupted_step(trainer, tmp_path):
    recovery_checks.check_survivors_continue(trainer, tmp_path, rank=1)


@pytest.mark.parametrize(("strategy", "then"), [("zero1", WRITE), ("fsdp", None)])
def test_killed_rank_is_replaced_and_this_process_is_unchanged(trainer, tmp_path, strategy, then):
    assert_kill_leaves_this_process_unchanged(trainer, tmp_path, strategy, then)


def test_rank_0_may_die_in_a_retention_rule(trainer, tmp_path):
    def killing_rule(checkpoints):
        if len(checkpoints) == 2 and helpers.once(tmp_path / "fault"):
            fault_injection.kill()
        return checkpoints

    workers, checkpoints = ScalingConfig(num_workers=(1, 2)), rt.Checkpoints(keep=[killing_rule])
    result = deterministic_fit(trainer, workers=workers, checkpoints=checkpoints)
    assert_matches_single_process(result, trainer)
    assert rt.open_run(result.path).checkpoints[-1].step == recovery_checks.STEPS
    assert (tmp_path / "fault").exists()
