"""Resuming a run after any one of its files is truncated, at further lengths.

The representative cases are in tests/unit/storage/test_damaged_runs.py.
"""

import pytest
from cases.damaged_runs import assert_survives_truncation


@pytest.mark.parametrize(("keep_last", "fraction"), [(1, 0.6), (2, 0)])
def test_resume_survives_any_one_truncated_file(trainer, tmp_path, caplog, keep_last, fraction):
    assert_survives_truncation(trainer, tmp_path, caplog, keep_last, fraction)
