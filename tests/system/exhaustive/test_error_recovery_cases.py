"""Resuming after a hook or a scheduler has raised, against an uninterrupted run.

The representative cases are in tests/unit/train/test_actions.py and test_errors.py.
"""

import pytest
from cases.error_recovery import (
    assert_failed_hook_runs_on_resume,
    assert_failed_scheduler_is_stepped_on_resume,
)


@pytest.mark.parametrize(
    ("hook", "workers", "rank", "strategy"),
    [
        ("on_step_end", 2, 1, "ddp"),
        ("on_step_end", 2, 0, "zero1"),
        ("on_validation_end", 2, 1, "ddp"),
        ("on_validation_end", 2, 0, "zero1"),
        ("on_epoch_end", 0, 0, "ddp"),
        ("on_epoch_end", 2, 1, "ddp"),
    ],
)
def test_failed_hook_is_rolled_back_and_runs_on_resume(
    trainer, tmp_path, hook, workers, rank, strategy
):
    assert_failed_hook_runs_on_resume(trainer, tmp_path, hook, workers, rank, strategy)


@pytest.mark.parametrize(
    ("workers", "rank", "every"), [(0, 0, "epoch"), (2, 0, "step"), (2, 0, "epoch"), (2, 1, "step")]
)
def test_failed_scheduler_is_stepped_on_resume(trainer, tmp_path, workers, rank, every):
    assert_failed_scheduler_is_stepped_on_resume(trainer, tmp_path, workers, rank, every)
