"""Data and steps that draw from their own generators, and checks of what they draw."""

import random
from functools import partial

import custom_objects
import helpers
import numpy as np
import torch
from custom_objects import Passing, seen_by
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter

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


def assert_draws_are_distinct(kind):
    draws = [value for rank in range(2) for value in load_two_epochs(LOADERS[kind](), rank, 2)]
    assert len(set(draws)) == len(draws) == 32


STOPS = {"between": {"epochs": 1}, "within": {"epochs": 2, "max_steps": 6}}


def assert_resume_draws_the_same(trainer, kind, stop):
    first, _ = seen_by(trainer(name="r", **STOPS[stop]), LOADERS[kind]())
    rest, result = seen_by(trainer(name="r", epochs=2), LOADERS[kind]())
    assert (first + rest, result.warnings) == (load_two_epochs(LOADERS[kind]()), [])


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


def assert_drawing_step_resumes(trainer, kind):
    unbroken = trainer(epochs=3).fit(LEARNERS[kind](), helpers.loader(), helpers.loader())
    helpers.assert_same_bits(custom_objects.resumed(trainer, LEARNERS[kind]).model, unbroken.model)


SLOW_LOADERS = ["many parts", "worker_init_fn", "subclass with processes"]
RESUMES = [
    (kind, stop)
    for kind in ("torch", "stream's part", "made on first use", "worker_init_fn", "subclass")
    for stop in STOPS
]
QUICK_RESUMES = [("torch", "within"), ("stream's part", "between"), ("subclass", "within")]
QUICK_LEARNERS = ["module"]
