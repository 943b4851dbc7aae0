"""Tests samplers that set attributes of their dataset for each batch, against the plain loop."""

import itertools
from types import SimpleNamespace

import helpers
import pytest
import torch
from custom_objects import seen_by
from torch.utils.data import DataLoader, Dataset, Subset

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter

SCALE = 1


class Scaled(Dataset):
    """Multiplies each sample by settings that it keeps in many kinds of places."""

    scale = 1

    def __init__(self):
        self.transforms = [SimpleNamespace(scale=1)]
        self.options, self.sizes, self.factor = {}, [1], torch.ones((), dtype=torch.int64)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        scale = self.scale * self.transforms[0].scale * self.options.get("scale", 1)
        return (index + 1) * scale * self.sizes[0] * int(self.factor) * SCALE


def replace_then_change(dataset, number):
    if number % 2:
        dataset.transforms[0].scale += 1
    else:
        dataset.transforms = [SimpleNamespace(scale=10 * number + 10)]


SETTERS = {
    "attribute": lambda dataset, number: setattr(dataset, "scale", number + 2),
    "only once": lambda dataset, number: number == 2 and setattr(dataset, "scale", 7),
    "cumulative": lambda dataset, number: setattr(dataset, "scale", dataset.scale + 1),
    "transform": lambda dataset, number: setattr(dataset.transforms[0], "scale", number + 2),
    "dict": lambda dataset, number: dataset.options.update(scale=number + 2),
    "list": lambda dataset, number: dataset.sizes.insert(0, dataset.sizes.pop() + 1),
    "tensor": lambda dataset, number: dataset.factor.add_(1),
    "replaced part": replace_then_change,
}


class SettingSampler:
    """Yields batches of `size` indices, or single ones, and calls `setter` before each."""

    def __init__(self, dataset, setter, size=4):
        self.dataset, self.setter, self.size = dataset, setter, size

    def __iter__(self):
        for number, start in enumerate(range(0, 16, self.size or 1)):
            self.setter(self.dataset, number)
            yield list(range(start, start + self.size)) if self.size else start


def loader(kind, **options):
    dataset = Scaled()
    sampler = SettingSampler(dataset, SETTERS[kind])
    return DataLoader(Subset(dataset, range(16)), batch_sampler=sampler, **options)


def plain_samples(data, epochs=2):
    """Return the samples that the plain loop sees."""
    return [value for _ in range(epochs) for batch in data for value in batch.tolist()]


def load_two_epochs(data, splitter):
    """Return the samples of one rank in two epochs, reading each step twice as a retry does."""
    rank_loader, samples = make_loader("train", data, 0, True), []
    for epoch, start in itertools.product(range(2), range(0, 4, splitter.batches_per_step)):
        first, again = (next(rank_loader.open(epoch, start, splitter)) for _ in range(2))
        values = [
            [v for microbatch in step_batch.microbatches for v in microbatch.batch.tolist()]
            for step_batch in (first, again)
        ]
        assert values[0] == values[1]
        samples += values[0]
        rank_loader.advance(first.num_batches)
    rank_loader.close()
    return samples


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("kind", SETTERS)
def test_each_rank_loads_a_batch_under_that_batchs_setting(kind, batches):
    expected = plain_samples(loader(kind))
    for rank in range(2):
        share = [value for index, value in enumerate(expected) if index % 4 // 2 == rank]
        assert load_two_epochs(loader(kind), BatchSplitter(rank, 2, batches)) == share


@pytest.mark.parametrize("kind", ["only once", "tensor", "replaced part"])
def test_loader_processes_receive_the_settings(trainer, kind):
    data = loader(kind, num_workers=1, persistent_workers=True)
    assert seen_by(trainer(epochs=2), data)[0] == plain_samples(loader(kind))


@pytest.mark.parametrize(
    ("stop", "fresh"), [(2, False), (4, True), (4, False), (6, True), (6, False)]
)
@pytest.mark.parametrize("kind", ["only once", "cumulative", "tensor", "replaced part"])
def test_settings_hold_through_a_resume(trainer, kind, stop, fresh):
    data = loader(kind)
    limit = {"epochs": 1} if stop == 4 else {"epochs": 2, "callbacks": [helpers.stop_at(stop)]}
    first, _ = seen_by(trainer(name="r", **limit), data)
    rest, result = seen_by(trainer(name="r", epochs=2), loader(kind) if fresh else data)
    assert (first + rest, result.warnings) == (plain_samples(loader(kind)), [])


def test_last_setting_of_an_index_sampler_applies_to_the_batch(trainer):
    def data():
        dataset = Scaled()
        return DataLoader(dataset, 4, sampler=SettingSampler(dataset, SETTERS["attribute"], None))

    assert seen_by(trainer(epochs=2), data(), grad_accumulation=2)[0] == plain_samples(data())


def test_batch_is_loaded_before_the_next_is_sampled(trainer, monkeypatch):
    def set_global(dataset, number):
        monkeypatch.setitem(globals(), "SCALE", number + 2)

    data = DataLoader(Scaled(), batch_sampler=SettingSampler(None, set_global))
    assert seen_by(trainer(epochs=2), data)[0] == plain_samples(data)


def test_validation_on_a_shared_dataset_keeps_the_training_setting(trainer):
    def step(model, batch):
        seen.extend(batch.tolist() if model.training else ())
        return model.weight.sum()

    seen, train = [], loader("attribute")
    sampler = SettingSampler(train.dataset.dataset, SETTERS["cumulative"])
    valid = DataLoader(train.dataset, batch_sampler=sampler)
    trainer(epochs=2, validate_every=rt.Every(steps=1)).fit(
        helpers.learner(step=step), train, valid
    )
    assert seen == plain_samples(loader("attribute"))


def test_two_workers_train_like_the_plain_loop(trainer):
    def step(model, batch):
        return model(batch[:, None].expand(-1, 4) / 200).square().mean()

    result = trainer(workers=2, epochs=2).fit(helpers.learner(step=step), loader("attribute"))
    helpers.assert_close(result.model, helpers.plain_loop(loader("attribute"), step=step, epochs=2))
