"""Tests a run's identity with each changed setting, damaged record and kind of random data.

The representative cases are in tests/unit/identity/test_job_identity.py.
"""

import itertools
import os

import helpers
import numpy as np
import pytest
from cases.job_identity import (
    assert_damaged_identity_is_refused,
    assert_other_settings_are_refused,
    assert_wrong_types_count_as_damage,
    lambda_schedule,
    sgd,
)
from job_variants import (
    Counting,
    Stream,
    job,
    loader,
)
from torch.utils import data as td


@pytest.mark.parametrize(
    ("settings", "fields", "message"),
    [
        ({"params": {"fold": 1, "new": 1}}, {}, "params.new was unset"),
        ({"epochs": 1}, {}, "epochs was 2, and is now 1"),
        ({}, {"scheduler": lambda_schedule(0.5)}, "factor was 1.0, and is now 0.5"),
        ({}, {"optimizer": lambda model: sgd(0.1)(model[3])}, "optimized parameters"),
        ({}, {"clip_norm": 1.0}, "clip_norm was None"),
        ({}, {"train": loader(shuffle=True)}, "SequentialSampler, and is now RandomSampler"),
    ],
)
def test_finished_run_is_not_returned_for_other_settings(
    trainer, tmp_path, settings, fields, message
):
    assert_other_settings_are_refused(trainer, tmp_path, settings, fields, message)


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"identity": 3}'])
def test_damaged_identity_resumes_only_with_if_exists_resume(trainer, tmp_path, content):
    assert_damaged_identity_is_refused(trainer, tmp_path, content)


@pytest.mark.parametrize(
    "wrong",
    [
        {"identity": {"train": {"the set of rows": {"sha256": "0", "sums": "x", "norm": 1}}}},
        {"identity": {"train": {"the set of rows": {"sha256": "0", "sums": [1, 2, 3]}}}},
        {"settings": [3]},
        {"settings": [{"step": "0", "values": {}}]},
        {"settings": [{"step": 0, "values": []}]},
    ],
)
def test_job_file_with_wrong_types_counts_as_damaged(trainer, tmp_path, wrong):
    assert_wrong_types_count_as_damage(trainer, tmp_path, wrong)


class Shuffling(td.Sampler):
    """Shuffles with a seed that it draws when it is built."""

    def __init__(self):
        self.seed = int.from_bytes(os.urandom(4))

    def __iter__(self):
        return iter(np.random.default_rng(self.seed).permutation(24).tolist())


class Unseeded(Stream):
    def __iter__(self):
        return (self._rows[index] for index in np.random.default_rng().permutation(24))


@pytest.mark.parametrize("reused", [False, True])
@pytest.mark.parametrize(
    "make",
    [lambda: loader(Counting(0)), lambda: loader(sampler=Shuffling()), lambda: loader(Unseeded(0))],
    ids=["counting", "drawn seed", "unseeded"],
)
def test_data_that_starts_differently_each_time_is_the_same(trainer, make, reused):
    arguments = job(make(), make())
    for epochs in (2, 2, 3):
        result = trainer(name="r", epochs=epochs).fit(
            *(arguments if reused else job(make(), make()))
        )
        assert result.epochs == epochs


def test_rare_augmentation_is_not_taken_for_other_data(trainer):
    flips = itertools.chain([True], itertools.cycle([False] * 5 + [True]))

    def collate(samples):
        inputs, targets = td.default_collate(samples)
        return inputs * (-1 if len(samples) == 2 and next(flips) else 1), targets

    for epochs in (1, 2, 3):
        result = trainer(name="r", epochs=epochs).fit(helpers.learner(), loader(collate_fn=collate))
        assert result.epochs == epochs
