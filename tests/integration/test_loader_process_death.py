"""The last complete step is saved when a worker's DataLoader process is killed."""

import pytest
from cases.error_recovery import assert_killed_loader_process_saves


@pytest.mark.parametrize("workers", [2])
@pytest.mark.parametrize("moment", ["in the step", "in the update", "in a hook"])
def test_killed_loader_process_saves_the_last_complete_step(trainer, tmp_path, workers, moment):
    assert_killed_loader_process_saves(trainer, tmp_path, workers, moment)
