"""A loader's own `__iter__` may augment otherwise on each rank, but must give the same samples."""

import helpers
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import raytrainer as rt
from raytrainer.data import rank_agreement
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter

INPUTS, TARGETS = helpers.regression(64).tensors
FIELDS = {
    "targets": (INPUTS, TARGETS),
    "no labels": (INPUTS,),
    "one class": (INPUTS, torch.zeros(64)),
    "a mask": (INPUTS, torch.ones(64, 4)),
}


def noise():
    return np.random.default_rng().random()


class Jittered(Dataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return [self.tensors[0][index] + noise(), *(each[index] for each in self.tensors[1:])]


class Passing(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Augmenting(DataLoader):
    def __iter__(self):
        return ([first + noise(), *rest] for first, *rest in super().__iter__())


class Shuffling(DataLoader):
    """It is in order for its first `orderly` passes."""

    orderly = 0

    def __iter__(self):
        self.orderly -= 1
        order = np.arange(64) if self.orderly >= 0 else np.random.default_rng().permutation(64)
        return (self.collate_fn([self.dataset[i] for i in rows]) for rows in order.reshape(-1, 8))


class Reordering(DataLoader):
    def __iter__(self):
        order = np.random.default_rng().permutation(32)
        return ([field[order] for field in batch] for batch in super().__iter__())


def compare(data):
    """Judge the first batch of two ranks."""
    feeds = [make_loader("train", data, 0, True) for _ in range(2)]
    windows = [next(feed.open(0, 0, BatchSplitter(rank, 2))) for rank, feed in enumerate(feeds)]
    everyones = [window.evidence() for window in windows]
    assert not rank_agreement.is_identical(everyones)
    rank_agreement.check_same_samples(everyones, feeds[0].source)


@pytest.mark.parametrize("dataset", [TensorDataset, Jittered])
@pytest.mark.parametrize("fields", FIELDS)
def test_another_order_is_told_whatever_the_fields(dataset, fields):
    with pytest.raises(rt.ConfigError, match="Give its generator a seed"):
        compare(Shuffling(dataset(*FIELDS[fields]), 8))


def test_another_order_within_the_samplers_batch_is_told():
    with pytest.raises(rt.ConfigError, match="Give its generator a seed"):
        compare(Reordering(TensorDataset(INPUTS, TARGETS), 32))


@pytest.mark.parametrize(
    ("kind", "dataset", "fields"),
    [
        *((Passing, Jittered, fields) for fields in FIELDS),
        (Augmenting, TensorDataset, "targets"),
        (Augmenting, TensorDataset, "one class"),
    ],
)
def test_another_augmentation_is_accepted(kind, dataset, fields):
    data = kind(dataset(*FIELDS[fields]), 8, shuffle=True)
    sampler = data.batch_sampler
    compare(data)
    assert data.batch_sampler is sampler


@pytest.mark.parametrize("orderly", [0, 3])
def test_an_unseeded_shuffle_is_refused_before_it_is_trained_on(trainer, orderly):
    data = Shuffling(helpers.regression(64), 8)
    data.orderly = orderly
    updated = helpers.At(8 * orderly + 1, lambda context: 1 / 0)
    with pytest.raises(rt.ConfigError, match="different batches from train"):
        trainer(workers=2, epochs=4, callbacks=[updated]).fit(helpers.learner(), data)


def test_an_unseeded_shuffle_is_refused_in_validation(trainer):
    with pytest.raises(rt.ConfigError, match="different batches from valid"):
        trainer(workers=2).fit(
            helpers.learner(), helpers.loader(), Shuffling(helpers.regression(64), 8)
        )
