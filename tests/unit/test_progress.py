"""Tests how `Progress` accumulates an epoch's loss. The oracle is a sum of fractions."""

import math
from fractions import Fraction

from hypothesis import example, given, settings, strategies as st

from raytrainer.progress import Progress

FINITE = st.floats(allow_nan=False, allow_infinity=False)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(FINITE, st.floats(1e-9, 1e9)), max_size=150), st.integers(0, 150))
@example([(0.0, 1.0), (1e308, 1.0), (1e308, 1.0)], 0)  # More than a float holds.
def test_epoch_loss_is_summed_exactly_across_a_save(steps, saved_at):
    progress = Progress()
    for index, step in enumerate(steps):
        progress.add_loss(*step)
        if index == saved_at:
            progress = Progress.from_state_dict(progress.state_dict())
    totals, weights = (sum(Fraction(step[n]) for step in steps) for n in (0, 1))
    assert progress.state_dict()["loss"] == (totals, weights)


def test_nonfinite_loss_stays_nonfinite():
    progress = Progress()
    for total in (1.0, math.inf, 2.0):
        progress.add_loss(total, 1.0)
    assert progress.mean_loss() == math.inf
    progress.add_loss(-math.inf, 1.0)
    assert math.isnan(progress.mean_loss())
