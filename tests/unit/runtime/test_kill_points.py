"""Kills a worker at named points of a step, a save and a recovery.

The oracle is the same run without the fault: its weights, checkpoints, history and stored steps.
"""

import pytest
import recovery_checks
from cases.kill_points import MAIN_KILLS, MAIN_SECOND_KILLS


@pytest.mark.parametrize(("point", "strategy"), MAIN_KILLS)
def test_kill_at_point_does_not_change_the_result(trainer, tmp_path, point, strategy):
    recovery_checks.check_kill_at_point(trainer, tmp_path, point, strategy)


@pytest.mark.parametrize(("victim", "first_fault", "strategy"), MAIN_SECOND_KILLS)
def test_second_kill_during_recovery(trainer, tmp_path, victim, first_fault, strategy):
    recovery_checks.check_second_kill(trainer, tmp_path, victim, first_fault, strategy)
