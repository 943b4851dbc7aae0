"""Tests that generators in the user's objects are seeded for each microbatch, like global ones."""

import pickle
import random
from functools import partial

import custom_objects
import helpers
import numpy as np
import pytest
import torch
from custom_objects import Passing, seen_by
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.resume.saved_position import LoaderState

GENERATORS = {
    "numpy": np.random.default_rng,
    "legacy": np.random.RandomState,
    "legacy over PCG": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "python": random.Random,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}
SHARED = np.random.default_rng(0)


def draw(generator):
    """Draw one float from a generator of any library."""
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator).item()
    return float(generator.random())


class Draws(Dataset):
    """Returns `source()` for each sample."""

    def __init__(self, source, samples=16):
        self.source, self.samples = source, samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return self.source()


class Transform:
    """Draws from a generator that is nested in a slot. It also serves as a `collate_fn`."""

    __slots__ = ("options",)

    def __init__(self, generator):
        self.options = {"generators": [generator]}

    def __call__(self, samples=None):
        (generator,) = self.options["generators"]
        return draw(generator) if samples is None else torch.tensor([self() for _ in samples])


class Lazy(Draws):
    """Creates its generator when the first sample is read."""

    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or self.source()
        return draw(self.generator)


class NewEachEpoch(Lazy):
    """Creates a new generator in `set_epoch`."""

    def set_epoch(self, epoch):
        self.generator = self.source()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(16))


def drawing(seed=0, kind="numpy", samples=16):
    """Return a dataset whose samples are draws from its own generator."""
    return Draws(Transform(GENERATORS[kind](seed)), samples)


def seed_by_process(number):
    """Give each loader process its own generator, as a `worker_init_fn` usually does."""
    info = torch.utils.data.get_worker_info()
    info.dataset.source = Transform(np.random.default_rng(info.seed))


def enclosing(generator):
    return lambda: generator.random()


LOADERS = {
    **{kind: lambda kind=kind: DataLoader(drawing(kind=kind), 4) for kind in GENERATORS},
    "wrapped": lambda: DataLoader(Subset(ConcatDataset([drawing(), drawing()]), range(8, 24)), 4),
    "many parts": lambda: DataLoader(
        Subset(ConcatDataset([drawing(samples=2) for _ in range(80)]), range(144, 160)), 4
    ),
    "closure": lambda: DataLoader(Draws(enclosing(np.random.default_rng(0))), 4),
    "bound method": lambda: DataLoader(Draws(random.Random(0).random), 4),
    "collate_fn": lambda: DataLoader(range(16), 4, collate_fn=Transform(random.Random(0))),
    "stream's collate_fn": lambda: DataLoader(
        Stream(range(16)), 4, collate_fn=Transform(random.Random(0))
    ),
    "stream's part": lambda: DataLoader(Stream(drawing()), 4),
    "made on first use": lambda: DataLoader(Lazy(partial(random.Random, 0)), 4),
    "made by set_epoch": lambda: DataLoader(NewEachEpoch(partial(random.Random, 0)), 4),
    "processes": lambda: DataLoader(drawing(), 4, num_workers=2),
    "worker_init_fn": lambda: DataLoader(
        drawing(), 4, num_workers=2, worker_init_fn=seed_by_process
    ),
    "subclass": lambda: Passing(drawing(), 4),
    "subclass with processes": lambda: Passing(drawing(), 4, num_workers=2),
}


def load_two_epochs(data, rank=0, size=1, seed=0):
    """Return the samples that one rank loads in two epochs."""
    loader, samples = make_loader("train", data, seed, True), []
    for epoch in range(2):
        for step_batch in loader.open(epoch, 0, BatchSplitter(rank, size)):
            samples += [
                value
                for microbatch in step_batch.microbatches
                for value in microbatch.batch.tolist()
            ]
            loader.advance(step_batch.num_batches)
    loader.close()
    return samples


@pytest.mark.parametrize("kind", LOADERS)
def test_every_sample_gets_its_own_draw_on_two_ranks(kind):
    draws = [value for rank in range(2) for value in load_two_epochs(LOADERS[kind](), rank, 2)]
    assert len(set(draws)) == len(draws) == 32


@pytest.mark.parametrize(
    "stop", [{"epochs": 1}, {"epochs": 2, "max_steps": 6}], ids=["between", "within"]
)
@pytest.mark.parametrize(
    "kind", ["torch", "stream's part", "made on first use", "worker_init_fn", "subclass"]
)
def test_resume_draws_what_the_unbroken_run_does(trainer, kind, stop):
    first, _ = seen_by(trainer(name="r", **stop), LOADERS[kind]())
    rest, result = seen_by(trainer(name="r", epochs=2), LOADERS[kind]())
    assert (first + rest, result.warnings) == (load_two_epochs(LOADERS[kind]()), [])


def test_loader_state_from_before_seeding_keeps_its_position():
    def new_loader():
        pairs = torch.utils.data.StackDataset(range(16), drawing())
        return make_loader("train", Passing(pairs, 4), 0, True)

    resumed = new_loader()
    resumed.restore_state(LoaderState(marks={0: 123, 1: 456}))
    (microbatch,) = next(resumed.open(0, 2, BatchSplitter())).microbatches
    assert microbatch.batch[0].tolist() == [8, 9, 10, 11]
    other = new_loader()
    other.restore_state(LoaderState(marks={0: 123, 1: 456}, seeded=True))
    with pytest.raises(rt.ConfigError, match="does not give the batches"):
        other.seek(0, 2, BatchSplitter())


@pytest.mark.parametrize("kind", GENERATORS)
def test_draws_depend_on_the_generators_seed_and_the_runs(kind):
    def draws(generator_seed, run_seed):
        return load_two_epochs(DataLoader(drawing(generator_seed, kind), 4), seed=run_seed)

    assert draws(0, 0) == draws(0, 0)
    assert len({*draws(0, 0), *draws(1, 0), *draws(0, 1)}) == 3 * 32


def test_two_generators_with_one_seed_draw_independently():
    pairs = DataLoader(torch.utils.data.StackDataset(drawing(), drawing()), 4, collate_fn=np.ravel)
    assert len(set(load_two_epochs(pairs))) == 64


def test_loader_processes_draw_what_the_rank_itself_would():
    assert load_two_epochs(LOADERS["processes"]()) == load_two_epochs(LOADERS["numpy"]())


class NoisyLinear(nn.Linear):
    """Adds noise from its own generator to its inputs."""

    def __init__(self):
        super().__init__(4, 2)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, inputs):
        return super().forward(inputs + torch.randn(inputs.shape, generator=self.generator))


def scaled(generator, model, batch):
    return helpers.mse(model, batch).loss * draw(generator)


def scaled_by_a_global(model, batch):
    return scaled(SHARED, model, batch)


def closure():
    generator = random.Random(0)
    return lambda model, batch: scaled(generator, model, batch)


LEARNERS = {
    "module": lambda: helpers.learner(model=NoisyLinear),
    "partial": lambda: helpers.learner(step=partial(scaled, np.random.RandomState(0))),
    "closure": lambda: helpers.learner(step=closure()),
    "global": lambda: helpers.learner(step=scaled_by_a_global),
}


@pytest.mark.parametrize("kind", LEARNERS)
def test_step_with_its_own_generator_resumes(trainer, kind):
    unbroken = trainer(epochs=3).fit(LEARNERS[kind](), helpers.loader(), helpers.loader())
    helpers.assert_same_bits(custom_objects.resumed(trainer, LEARNERS[kind]).model, unbroken.model)


def test_deterministic_workers_draw_what_one_process_does(trainer):
    def fit(workers):
        pairs = torch.utils.data.StackDataset(helpers.regression(16), drawing())
        inner = closure()
        learner = helpers.learner(
            model=NoisyLinear,
            step=lambda model, batch: inner(model, batch[0]) * batch[1].mean(),
            micro_batch_size=2,
        )
        return trainer(workers=workers, deterministic=True).fit(learner, DataLoader(pairs, 8))

    helpers.assert_same_bits(fit(2).model, fit(0).model)


@pytest.mark.parametrize("loader_class", [DataLoader, Passing])
def test_fit_leaves_the_generators_unchanged(trainer, loader_class):
    data, model, generator = loader_class(drawing(), 4), NoisyLinear(), random.Random(0)

    def states():
        return pickle.dumps([data.dataset, model.generator.get_state().tolist(), generator])

    def step(model, batch):
        return model(batch.float()).sum() * draw(generator)

    before = states()
    trainer(max_steps=2, validate_every=rt.Every(steps=1)).fit(
        helpers.learner(model=model, step=step), data, data
    )
    assert states() == before


def test_stream_keeps_its_order_when_the_step_shares_its_generator(trainer):
    stream = custom_objects.Drawing()
    generator = stream.generator

    def step(model, batch):
        return helpers.mse(model, batch).loss + 0 * draw(generator)

    result = trainer(epochs=2).fit(helpers.learner(step=step), DataLoader(stream, 8))
    helpers.assert_close(
        result.model, helpers.plain_loop(DataLoader(custom_objects.Drawing(), 8), epochs=2)
    )
