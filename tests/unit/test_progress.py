import math
from fractions import Fraction

from hypothesis import example, given, settings, strategies as st

from raytrainer.progress import Progress

FINITE = st.floats(allow_nan=False, allow_infinity=False)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(FINITE, st.floats(1e-9, 1e9)), max_size=150), st.integers(0, 150))
@example([(0.0, 1.0), (1e308, 1.0), (1e308, 1.0)], 0)  # More than a float holds.
def test_an_epochs_loss_is_summed_exactly_wherever_it_was_saved(steps, saved):
    at = Progress()
    for index, step in enumerate(steps):
        at.add_loss(*step)
        if index == saved:
            at = Progress(**at.state_dict())
    totals, weights = (sum(Fraction(step[n]) for step in steps) for n in (0, 1))
    assert at.state_dict()["loss"] == (totals, weights)


def test_a_loss_that_is_not_finite_stays_so():
    at = Progress()
    for total in (1.0, math.inf, 2.0):
        at.add_loss(total, 1.0)
    assert at.mean_loss() == math.inf
    at.add_loss(-math.inf, 1.0)
    assert math.isnan(at.mean_loss())
