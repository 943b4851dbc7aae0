"""Whether a new group goes on from its survivors, or back to a checkpoint."""

import pytest

from raytrainer.worker.joining import Standing, why_go_back


@pytest.mark.parametrize(
    ("standings", "words"),
    [
        ([Standing(9), Standing()], None),
        ([Standing(), Standing()], "No worker"),
        ([Standing(9, irreplaceable=True), Standing()], "Part of the state"),
        ([Standing(9), Standing(9, irreplaceable=True)], "Part of the state"),
        ([Standing(9, handed_over=True, irreplaceable=True)], None),
        ([Standing(9, saved=5, needed=[2, 5])], None),
        ([Standing(9, saved=7, needed=[5])], None),  # Only a timer's is lost, and any step will do.
        ([Standing(9, saved=9, needed=[5, 9])], None),  # This very state can be saved again.
        ([Standing(9, saved=7, needed=[5, 7])], "A checkpoint was lost"),
        ([Standing(9, saved=9, needed=[7, 9])], "A checkpoint was lost"),
    ],
)
def test_with_a_checkpoint_at_progress_5(standings, words):
    why = why_go_back(standings, 5)
    assert why is None if words is None else why.startswith(words)
