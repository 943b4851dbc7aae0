"""Whether a new group goes on from its survivors, or back to a checkpoint."""

import pytest

from raytrainer.runtime.state_sync import RankState, rollback_reason


@pytest.mark.parametrize(
    ("standings", "words"),
    [
        ([RankState(9), RankState()], None),
        ([RankState(), RankState()], "No worker"),
        ([RankState(9, irreplaceable=True), RankState()], "Part of the state"),
        ([RankState(9), RankState(9, irreplaceable=True)], "Part of the state"),
        ([RankState(9, handed_over=True, irreplaceable=True)], None),
        ([RankState(9, saved=5, required_saves=[2, 5])], None),
        (
            [RankState(9, saved=7, required_saves=[5])],
            None,
        ),  # Only a timer's is lost, and any step will do.
        (
            [RankState(9, saved=9, required_saves=[5, 9])],
            None,
        ),  # This very state can be saved again.
        ([RankState(9, saved=7, required_saves=[5, 7])], "A checkpoint was lost"),
        ([RankState(9, saved=9, required_saves=[7, 9])], "A checkpoint was lost"),
    ],
)
def test_with_a_checkpoint_at_progress_5(standings, words):
    why = rollback_reason(standings, 5)
    assert why is None if words is None else why.startswith(words)
