"""Whether a new generation continues from its survivors, or rolls back to a checkpoint."""

import pytest

from raytrainer.runtime.state_sync import RankState, rollback_reason


@pytest.mark.parametrize(
    ("rank_states", "message"),
    [
        ([RankState(9), RankState()], None),
        ([RankState(), RankState()], "No worker"),
        ([RankState(9, irreplaceable=True), RankState()], "Part of the state"),
        ([RankState(9), RankState(9, irreplaceable=True)], "Part of the state"),
        ([RankState(9, handed_over=True, irreplaceable=True)], None),
        ([RankState(9, saved=5, required_saves=[2, 5])], None),
        # Only a timed checkpoint is lost, for which any step will do.
        ([RankState(9, saved=7, required_saves=[5])], None),
        # This very state can be saved again.
        ([RankState(9, saved=9, required_saves=[5, 9])], None),
        ([RankState(9, saved=7, required_saves=[5, 7])], "A checkpoint was lost"),
        ([RankState(9, saved=9, required_saves=[7, 9])], "A checkpoint was lost"),
    ],
)
def test_reason_to_roll_back_to_a_checkpoint_at_progress_5(rank_states, message):
    reason = rollback_reason(rank_states, 5)
    assert reason is None if message is None else reason.startswith(message)
