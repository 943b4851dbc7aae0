"""Tests that a loader's `__iter__` may augment differently on each rank, but not reorder."""

import helpers
import numpy as np
import pytest
import torch
from custom_objects import Passing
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
    """Adds unseeded noise to the first field of each sample."""

    def __init__(self, *tensors):
        self.tensors = tensors

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return [self.tensors[0][index] + noise(), *(tensor[index] for tensor in self.tensors[1:])]


class Augmenting(DataLoader):
    """Adds unseeded noise to the first field of each batch."""

    def __iter__(self):
        return ([first + noise(), *rest] for first, *rest in super().__iter__())


class Shuffling(DataLoader):
    """Shuffles without a seed, except in its first `ordered_epochs` epochs."""

    ordered_epochs = 0

    def __iter__(self):
        self.ordered_epochs -= 1
        order = (
            np.arange(64) if self.ordered_epochs >= 0 else np.random.default_rng().permutation(64)
        )
        return (self.collate_fn([self.dataset[i] for i in rows]) for rows in order.reshape(-1, 8))


class Reordering(DataLoader):
    """Shuffles without a seed within each of its sampler's batches."""

    def __iter__(self):
        order = np.random.default_rng().permutation(32)
        return ([field[order] for field in batch] for batch in super().__iter__())


def compare_two_ranks(data):
    """Run the check for equal samples on the first batches of two ranks."""
    loaders = [make_loader("train", data, 0, True) for _ in range(2)]
    step_batches = [
        next(loader.open(0, 0, BatchSplitter(rank, 2))) for rank, loader in enumerate(loaders)
    ]
    evidence = [step_batch.evidence() for step_batch in step_batches]
    assert not rank_agreement.is_identical(evidence)
    rank_agreement.check_same_samples(evidence, loaders[0].source)


@pytest.mark.parametrize("dataset", [TensorDataset, Jittered])
@pytest.mark.parametrize("fields", FIELDS)
def test_different_order_is_refused_whatever_the_fields(dataset, fields):
    with pytest.raises(rt.ConfigError, match="Give its generator a seed"):
        compare_two_ranks(Shuffling(dataset(*FIELDS[fields]), 8))


def test_different_order_within_a_batch_is_refused():
    with pytest.raises(rt.ConfigError, match="Give its generator a seed"):
        compare_two_ranks(Reordering(TensorDataset(INPUTS, TARGETS), 32))


@pytest.mark.parametrize(
    ("loader_class", "dataset", "fields"),
    [
        *((Passing, Jittered, fields) for fields in FIELDS),
        (Augmenting, TensorDataset, "targets"),
        (Augmenting, TensorDataset, "one class"),
    ],
)
def test_different_augmentation_is_accepted(loader_class, dataset, fields):
    data = loader_class(dataset(*FIELDS[fields]), 8, shuffle=True)
    sampler = data.batch_sampler
    compare_two_ranks(data)
    assert data.batch_sampler is sampler


@pytest.mark.parametrize("ordered_epochs", [0, 3])
def test_unseeded_shuffle_is_refused_before_it_is_trained_on(trainer, ordered_epochs):
    data = Shuffling(helpers.regression(64), 8)
    data.ordered_epochs = ordered_epochs
    fail_if_trained = helpers.At(8 * ordered_epochs + 1, lambda context: 1 / 0)
    with pytest.raises(rt.ConfigError, match="different batches from train"):
        trainer(workers=2, epochs=4, callbacks=[fail_if_trained]).fit(helpers.learner(), data)


def test_unseeded_shuffle_is_refused_in_validation(trainer):
    with pytest.raises(rt.ConfigError, match="different batches from valid"):
        trainer(workers=2).fit(
            helpers.learner(), helpers.loader(), Shuffling(helpers.regression(64), 8)
        )
