"""Sharded checkpoints after stops, damage and errors, against an uninterrupted run.

The representative cases are in tests/unit/checkpoint/test_sharded_saving.py.
"""

import fault_injection
import helpers
import pytest
from cases.sharded_saving import SHARDED, assert_damage_falls_back, assert_error_saves_last_step


def test_stop_within_an_epoch_resumes_to_the_same_bits(trainer):
    fault_injection.fit(trainer, helpers.stop_at(5), name="r", **SHARDED)
    fault_injection.assert_same_end(
        fault_injection.fit(trainer, name="r", **SHARDED), fault_injection.fit(trainer, **SHARDED)
    )


@pytest.mark.parametrize("name", ["model-00002-*", "model.*.json"])
def test_damaged_file_falls_back_to_the_previous_checkpoint(trainer, name):
    assert_damage_falls_back(trainer, name)


@pytest.mark.parametrize("where", ["forward", "hook", "validation"])
def test_error_on_one_rank_saves_the_last_step(trainer, tmp_path, where):
    assert_error_saves_last_step(trainer, tmp_path, where)
