"""The weight of a ready-made batch of each form, as a whole batch and in shards.

The representative cases are in tests/unit/data/test_fingerprints.py.
"""

import pytest
from cases.batch_forms import (
    CASES,
    QUICK_CASES,
    assert_weighted_by_samples,
)


@pytest.mark.parametrize(("form", "wrap"), [case for case in CASES if case not in QUICK_CASES])
def test_ready_made_batches_are_weighted_by_their_samples(trainer, form, wrap):
    assert_weighted_by_samples(trainer, form, wrap)
