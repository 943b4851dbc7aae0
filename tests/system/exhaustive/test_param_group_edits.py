"""Tests that each edit to an optimizer's parameter groups survives a resume.

The representative cases are in tests/unit/optim/test_param_groups.py.
"""

import pytest
from cases.param_groups import (
    EDITS,
    QUICK_EDITS,
    assert_edited_groups_resume,
    assert_scheduled_rates_are_kept,
)


@pytest.mark.parametrize("name", [name for name in EDITS if name not in QUICK_EDITS])
def test_edited_groups_resume(trainer, name):
    assert_edited_groups_resume(trainer, name)


@pytest.mark.parametrize("name", ["dropped", "reversed"])
def test_edited_groups_keep_their_scheduled_rates(trainer, name):
    assert_scheduled_rates_are_kept(trainer, name)
