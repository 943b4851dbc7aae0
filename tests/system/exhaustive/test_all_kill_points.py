"""Kills a worker at each named point of a step, a save and a recovery, under "ddp" and "zero1".

The oracle is the same run without the fault. The representative cases are in
tests/unit/runtime/test_kill_points.py.
"""

import fault_injection
import pytest
import recovery_checks
from cases.kill_points import MAIN_KILLS, MAIN_SECOND_KILLS
from recovery_checks import KILL_CASES, SECOND_KILL_CASES, other_strategy

import raytrainer as rt


def all_except(main, cases):
    """Return `cases` under both strategies, without those in `main`."""
    return [case for case in cases + other_strategy(cases) if case not in main]


@pytest.mark.parametrize(("point", "strategy"), all_except(MAIN_KILLS, KILL_CASES))
def test_kill_at_point_does_not_change_the_result(trainer, tmp_path, point, strategy):
    recovery_checks.check_kill_at_point(trainer, tmp_path, point, strategy)


@pytest.mark.parametrize(
    ("victim", "first_fault", "strategy"), all_except(MAIN_SECOND_KILLS, SECOND_KILL_CASES)
)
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
