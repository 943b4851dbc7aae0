"""Kills a worker at named points of a step, a save and a recovery.

The oracle is the same run without the fault: its weights, checkpoints, history and stored steps.
"""

import fault_injection
import pytest
import recovery_checks

import raytrainer as rt


@pytest.mark.parametrize(("point", "strategy"), recovery_checks.KILL_CASES)
def test_kill_at_point_does_not_change_the_result(trainer, tmp_path, point, strategy):
    recovery_checks.check_kill_at_point(trainer, tmp_path, point, strategy)


@pytest.mark.parametrize(("victim", "first_fault", "strategy"), recovery_checks.SECOND_KILL_CASES)
def test_second_kill_during_recovery(trainer, tmp_path, victim, first_fault, strategy):
    recovery_checks.check_second_kill(trainer, tmp_path, victim, first_fault, strategy)


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_early_stop_is_decided_again_after_its_checkpoint_is_lost(trainer, tmp_path, strategy):
    settings = {"workers": 2, "strategy": strategy, "early_stopping": rt.EarlyStopping(patience=1)}
    point = {"then": recovery_checks.WRITE, "step": 9, "rank": 0}
    kill = fault_injection.Strike(tmp_path / "fault", fault_injection.kill, "on_epoch_end", **point)
    result = fault_injection.fit(trainer, kill, **settings)
    expected = fault_injection.fit(trainer, **settings)
    assert (tmp_path / "fault-0").exists()
    assert (expected.status, expected.steps) == ("early_stopped", 9)
    fault_injection.assert_same_end(result, expected)
