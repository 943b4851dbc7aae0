"""Runs each kill of tests/unit/runtime/test_kill_points.py with the other of "ddp" and "zero1".

The oracle is the same run without the fault.
"""

import pytest
import recovery_checks
from recovery_checks import KILL_CASES, SECOND_KILL_CASES, other_strategy


@pytest.mark.parametrize(("point", "strategy"), other_strategy(KILL_CASES))
def test_kill_at_point_does_not_change_the_result(trainer, tmp_path, point, strategy):
    recovery_checks.check_kill_at_point(trainer, tmp_path, point, strategy)


@pytest.mark.parametrize(("victim", "first_fault", "strategy"), other_strategy(SECOND_KILL_CASES))
def test_second_kill_during_recovery(trainer, tmp_path, victim, first_fault, strategy):
    recovery_checks.check_second_kill(trainer, tmp_path, victim, first_fault, strategy)
