"""Resuming data that keeps its state in each kind of place, or that is not seeded.

The representative cases are in tests/unit/data/test_stateful_loaders.py.
"""

import pytest
from cases.stateful_loaders import (
    AUGMENTED,
    QUICK_AUGMENTED,
    QUICK_RANDOMLY_SEEDED,
    QUICK_STATEFUL_DATA,
    RANDOMLY_SEEDED,
    STATEFUL_DATA,
    assert_augmented_data_resumes,
    assert_random_seed_resumes,
    assert_state_is_replayed,
)


@pytest.mark.parametrize(
    "kind", [case for case in STATEFUL_DATA if case not in QUICK_STATEFUL_DATA]
)
def test_state_that_is_not_stored_is_replayed_exactly(trainer, tmp_path, kind):
    assert_state_is_replayed(trainer, tmp_path, kind)


@pytest.mark.parametrize(
    "kind", [case for case in RANDOMLY_SEEDED if case not in QUICK_RANDOMLY_SEEDED]
)
def test_order_with_a_randomly_drawn_seed_resumes(trainer, kind):
    assert_random_seed_resumes(trainer, kind)


@pytest.mark.parametrize("kind", [case for case in AUGMENTED if case not in QUICK_AUGMENTED])
def test_unseeded_augmentation_resumes_with_each_sample_once(trainer, kind):
    assert_augmented_data_resumes(trainer, kind)
