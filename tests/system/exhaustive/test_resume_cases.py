"""Tests resuming with loader processes, and after each kind of damage to a checkpoint.

The representative cases are in tests/unit/state/test_resume.py.
"""

import pytest
from cases.resume import (
    assert_falls_back_after_damage,
    assert_resume_matches_the_unbroken_run,
    garbled,
    truncated,
)


@pytest.mark.parametrize(("workers", "num_workers", "stop", "strategy"), [(2, 2, 3, "ddp")])
def test_resume_matches_the_unbroken_run_bit_for_bit(trainer, workers, num_workers, stop, strategy):
    assert_resume_matches_the_unbroken_run(trainer, workers, num_workers, stop, strategy)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", garbled),
        ("state.safetensors", truncated),
        ("state.safetensors", garbled),
        ("manifest.json", truncated),
    ],
)
def test_damaged_checkpoint_falls_back_to_the_previous_one(trainer, tmp_path, caplog, file, damage):
    assert_falls_back_after_damage(trainer, tmp_path, caplog, file, damage)
