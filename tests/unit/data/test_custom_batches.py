"""Tests that custom samples, batches and samplers reach the step as they do in the plain loop."""

import queue
import threading
from collections.abc import Mapping

import helpers
import numpy as np
import pytest
import torch
from custom_objects import Passing, seen_by
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, default_collate

import raytrainer as rt


class Sentence(list):
    def __init__(self, tokens, label=0):
        super().__init__(tokens)
        self.label = label


class Row(Mapping):
    def __init__(self, tokens, label):
        self.tokens, self.label = torch.tensor(tokens), label

    def __getitem__(self, key):
        return vars(self)[key]

    def __iter__(self):
        return iter(vars(self))

    def __len__(self):
        return 2


@pytest.mark.parametrize("sample_class", [Sentence, Row])
def test_stream_samples_keep_their_class_and_attributes(trainer, sample_class):
    class Stream(IterableDataset):
        def __iter__(self):
            return (sample_class([1, 2], label) for label in range(8))

    data = DataLoader(Stream(), 2, collate_fn=lambda rows: torch.tensor([r.label for r in rows]))
    assert seen_by(trainer(), data, grad_accumulation=2)[0] == list(range(8))


def test_batch_may_be_a_strided_scalar_in_a_dict_with_attributes(trainer):
    class Dotted(dict):
        __getattr__ = dict.__getitem__

    table = torch.arange(6.0).view(3, 2)
    shards = rt.Shards(lambda _: [Dotted(x=table[row : row + 1, 1]) for row in range(3)])
    assert seen_by(trainer(), shards, rows=lambda batch: batch.x)[0] == [1, 3, 5]


@pytest.mark.parametrize("samples", [4, 8], ids=["square", "short"])
def test_time_first_batch_is_not_split(trainer, samples):
    class TimeFirst(DataLoader):
        def __iter__(self):
            return (batch.T for batch in super().__iter__())

    data = TimeFirst(torch.zeros(samples, 4), samples)
    assert seen_by(trainer(), data, rows=lambda b: b.shape, micro_batch_size=2)[0] == [4, samples]


def test_samples_dropped_by_collate_fn_have_no_loss_weight(trainer):
    rows = [None if number % 8 < 3 else row for number, row in enumerate(helpers.regression(24))]
    data = DataLoader(rows, 8, collate_fn=lambda rows: tuple(zip(*filter(None, rows), strict=True)))
    learner = helpers.learner(
        step=lambda model, batch: helpers.mse(model, list(map(torch.stack, batch))).loss,
        micro_batch_size=2,
    )
    plain = DataLoader(rows, 8, collate_fn=lambda rows: default_collate(list(filter(None, rows))))
    helpers.assert_close(trainer().fit(learner, data).model, helpers.plain_loop(plain))


def test_loader_that_prefetches_in_a_thread_keeps_the_plain_order(trainer):
    class Prefetching(DataLoader):
        def __iter__(self):
            ready, batches = queue.Queue(), super().__iter__()
            torch.rand(np.random.default_rng().integers(1, 99))  # As a step might, meanwhile.
            threading.Thread(target=lambda: list(map(ready.put, [*batches, None]))).start()
            return (item[0] for item in iter(lambda: [ready.get()], [None]))

    prefetching, plain = (
        loader_class(range(24), 4, shuffle=True) for loader_class in (Prefetching, DataLoader)
    )
    assert seen_by(trainer(epochs=2), prefetching)[0] == seen_by(trainer(epochs=2), plain)[0]
    assert prefetching.sampler.generator is None


def test_loader_subclass_with_unseeded_augmentation_trains_with_a_warning(trainer):
    class Jittered(Dataset):
        def __len__(self):
            return 22

        def __getitem__(self, index):
            inputs, targets = helpers.regression()[index]
            return inputs + np.random.default_rng().random(), targets

    result = trainer(workers=2).fit(helpers.learner(), Passing(Jittered(), 8))
    (warning,) = result.warnings
    assert (result.steps, "different batches from train" in warning) == (3, True)


def test_sampler_may_seed_its_generator_in_set_epoch(trainer):
    class Seeding(Sampler):
        def __init__(self):
            self.generator = torch.Generator()

        def set_epoch(self, epoch):
            self.generator.manual_seed(7 + epoch)

        def __iter__(self):
            return iter(torch.randperm(8, generator=self.generator).tolist())

    orders = [torch.randperm(8, generator=torch.Generator().manual_seed(n)) for n in (7, 8)]
    data = DataLoader(range(8), 4, sampler=Seeding())
    assert seen_by(trainer(epochs=2), data)[0] == torch.cat(orders).tolist()


def test_two_generators_of_a_sampler_stay_independent(trainer):
    class Pairs(Sampler):
        def __init__(self):
            self.left, self.right = np.random.default_rng(1), np.random.default_rng(2)

        def __iter__(self):
            return iter(np.stack([self.left.permutation(20), self.right.permutation(20)]).tolist())

    seen = seen_by(trainer(), DataLoader(range(20), batch_sampler=Pairs()))[0]
    assert sorted(seen[:20]) == sorted(seen[20:])
    assert seen[:20] != seen[20:]
