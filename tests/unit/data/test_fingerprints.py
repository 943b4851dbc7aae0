"""Tests the fingerprints of samples, and how the samples of a ready-made batch are counted."""

import random
import zlib

import numpy as np
import pytest
import torch
from cases.batch_forms import (
    QUICK_CASES,
    assert_weighted_by_samples,
    images,
    mean_losses,
    values,
)

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.train.prediction_migration import combine_fingerprints, is_same_fingerprint
from raytrainer.utils.hashing import fingerprint


def test_different_values_have_different_fingerprints():
    fingerprints = list(map(fingerprint, values()))
    assert len(set(fingerprints)) == len(fingerprints)
    assert fingerprints == list(map(fingerprint, values()))


@pytest.mark.parametrize(
    "seeded",
    [
        random.Random,
        np.random.default_rng,
        np.random.RandomState,
        lambda seed: torch.Generator().manual_seed(seed),
    ],
)
def test_state_of_a_generator_in_a_sample_is_not_fingerprinted(seeded):
    assert fingerprint({"x": 1, "rng": seeded(0)}) == fingerprint({"x": 1, "rng": seeded(1)})


def test_fingerprints_stored_by_earlier_releases_still_verify():
    def crc(*numbers):
        return zlib.crc32("".join(map(str, numbers)).encode())

    assert is_same_fingerprint(crc(1, 23), fingerprint([1, 23]))
    assert not is_same_fingerprint(crc(1, 24), fingerprint([1, 23]))
    assert not is_same_fingerprint(fingerprint([12, 3]), fingerprint([1, 23]))
    step_batch = next(
        make_loader("data", rt.WholeBatches([[5, 6]]), 0, False).open(0, 0, BatchSplitter())
    )
    stored = crc(crc(0, crc(5, 6)), crc(5, 6))
    assert is_same_fingerprint(
        stored, combine_fingerprints([step_batch.fingerprint, step_batch.content_fingerprint])
    )


@pytest.mark.parametrize(("form", "wrap"), QUICK_CASES)
def test_ready_made_batches_are_weighted_by_their_samples(trainer, form, wrap):
    assert_weighted_by_samples(trainer, form, wrap)


def test_rank_that_gets_only_the_short_batch_counts_it_correctly():
    batches = rt.WholeBatches([images([0.0] * 2, (5,)), images([10.0], (5,))])
    step_batches = [
        next(make_loader("t", batches, 0, True).open(0, 0, BatchSplitter(n, 2, 2))) for n in (0, 1)
    ]
    assert [step_batch.microbatches[0].samples for step_batch in step_batches] == [2, 1]


def test_batches_of_ambiguous_size_need_targets_or_a_loss_weight(trainer):
    batches = rt.WholeBatches([(torch.zeros(7), torch.zeros(4)), (torch.zeros(7), torch.ones(1))])
    with pytest.raises(rt.ConfigError, match=r"len\(batch\[0\]\), len\(batch\[1\]\).*weight="):
        mean_losses(trainer, batches, lambda batch: batch[1])
    for output_fields in (
        {"targets": lambda batch: batch[1]},
        {"weight": lambda batch: len(batch[1])},
    ):
        assert mean_losses(
            trainer, batches, lambda batch: batch[1], **output_fields
        ) == pytest.approx((0.2, 0.2))
