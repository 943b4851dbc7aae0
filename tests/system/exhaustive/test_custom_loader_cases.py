"""Resuming each kind of custom loader, sampler and stream.

The representative cases are in tests/unit/data/test_custom_loaders.py.
"""

import random

import helpers
import pytest
from cases.custom_loaders import (
    QUICK_SOURCES,
    assert_in_place_shuffle_resumes,
    assert_resumes_like_the_plain_loop,
)
from custom_objects import SOURCES
from torch.utils.data import DataLoader, IterableDataset


@pytest.mark.parametrize("kind", [case for case in SOURCES if case not in QUICK_SOURCES])
def test_stateful_data_resumes_like_the_plain_loop(trainer, kind):
    assert_resumes_like_the_plain_loop(trainer, kind)


@pytest.mark.parametrize("samples", [30_000], ids=["too large to save"])
def test_sampler_that_shuffles_in_place_resumes(trainer, samples):
    assert_in_place_shuffle_resumes(trainer, samples)


def test_stream_with_persistent_workers_resumes(trainer):
    class Rotating(IterableDataset):
        def __init__(self):
            self.rows, self.generator = list(helpers.regression()), random.Random(0)

        def __iter__(self):
            self.generator.shuffle(self.rows)
            return iter(self.rows)

    def data():
        return DataLoader(Rotating(), 8, num_workers=1, persistent_workers=True)

    for name, stop in (("within", 4), ("between", 6)):
        trainer(name=name, epochs=3, callbacks=[helpers.stop_at(stop)]).fit(
            helpers.learner(), data()
        )
        result = trainer(name=name, epochs=3).fit(helpers.learner(), data())
        helpers.assert_close(result.model, helpers.plain_loop(data(), epochs=3))
