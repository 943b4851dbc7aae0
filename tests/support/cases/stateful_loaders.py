"""Data with state that no checkpoint holds, and checks that it resumes like the unbroken run."""

import copy
import itertools
import os
import random

import helpers
import numpy as np
import torch
from custom_objects import Passing, seen_by
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Sampler

import raytrainer as rt

PASSES, ORDER = 0, []


class Calling(IterableDataset):
    """Streams what `rows()` returns in each epoch."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows())


class Counted(Sampler):
    """Rotates its order by a global count of epochs."""

    def __iter__(self):
        global PASSES
        PASSES += 1
        return iter(np.roll(np.arange(12), PASSES).tolist())


def shuffled_global():
    random.shuffle(ORDER)
    return list(ORDER)


class Files(IterableDataset):
    """Swaps two of its file names in each epoch."""

    def __init__(self, kind=list):
        self.files = kind([f"shard-{number}" for number in range(3)])

    def __iter__(self):
        self.files[1], self.files[2] = self.files[2], self.files[1]  # The first file stays first.
        return (4 * int(name[-1]) + row for name in self.files for row in range(4))


class Rotated(Sampler):
    """Rotates the keys of a dict after each epoch."""

    def __init__(self):
        self.sources = {"shard-a": 0, "shard-b": 4, "shard-c": 8}

    def __iter__(self):
        yield from (first + row for first in self.sources.values() for row in range(4))
        self.sources = dict([*self.sources.items()][1:] + [*self.sources.items()][:1])


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(DataLoader):
    """Keeps one iterator over all epochs, so that its processes never restart."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


def enclosed(make):
    state = make()
    return DataLoader(Calling(lambda: itertools.islice(state, 12)), 4)


def drawing():
    generator = np.random.default_rng(0)
    return DataLoader(Calling(lambda: (generator.integers(99) for _ in range(12))), 4)


def counting_at_the_end():
    state = {"passes": 0}

    def rows():
        yield from [0, 1, 2, 3, *range(state["passes"], state["passes"] + 8)]
        state["passes"] += 1

    return DataLoader(Calling(rows), 4)


STATEFUL_DATA = {
    "global number": lambda: DataLoader(range(12), 4, sampler=Counted()),
    "global list": lambda: DataLoader(Calling(shuffled_global), 4),
    "closure's generator": drawing,
    "closure's iterator": lambda: enclosed(itertools.count),
    "closure's dict": counting_at_the_end,
    "names": lambda: DataLoader(Files(), 4),
    "array of names": lambda: DataLoader(Files(np.array), 4),
    "keys": lambda: DataLoader(range(12), 4, sampler=Rotated()),
    "one iterator": lambda: Endless(range(12), 4, shuffle=True),
}


def as_in_a_new_process(kind):
    """Reset this module's globals, and build the data."""
    globals().update(PASSES=0, ORDER=list(range(12)))
    return STATEFUL_DATA[kind]()


def until(stop):
    """Return the settings that end a run after so many steps, at three steps an epoch."""
    return {"epochs": 4, "max_steps": stop} if stop % 3 else {"epochs": stop // 3}


def assert_state_is_replayed(trainer, tmp_path, kind):
    unbroken, _ = seen_by(trainer(epochs=4, checkpoints=None), as_in_a_new_process(kind))
    for name in ("new objects", "same objects"):
        seen, data = [], as_in_a_new_process(kind)
        for stop in (3, 4, 6, 8, 12):
            rows, result = seen_by(trainer(name=name, **until(stop)), data)
            seen, data = seen + rows, as_in_a_new_process(kind) if name == "new objects" else data
            assert (seen, result.warnings) == (unbroken[: 4 * stop], []), name
        stored = helpers.stored_bytes(tmp_path / "runs" / name / "checkpoints")
        assert [word for word in (b"shard-", b"PASSES", b"ORDER") if word in stored] == []


class Seeded(Sampler):
    """Shuffles with a seed that it draws when it is built."""

    def __init__(self):
        self.seed = int.from_bytes(os.urandom(4))

    def __iter__(self):
        return iter(np.random.default_rng(self.seed).permutation(12).tolist())


class Permuting(IterableDataset):
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        return iter(self.generator.permutation(12))


def randomly_seeded():
    generator = torch.Generator()
    generator.seed()
    return DataLoader(range(12), 4, sampler=RandomSampler(range(12), generator=generator))


RANDOMLY_SEEDED = {
    "generator": randomly_seeded,
    "seed": lambda: DataLoader(range(12), 4, sampler=Seeded()),
    "stream": lambda: DataLoader(Permuting(), 4),
}


def assert_random_seed_resumes(trainer, kind):
    data = RANDOMLY_SEEDED[kind]
    first, seen = data(), []
    unbroken, _ = seen_by(trainer(epochs=3), copy.deepcopy(first))
    for stop in (1, 3, 5, 9):
        rows, result = seen_by(trainer(name="r", **until(stop)), first if stop == 1 else data())
        seen += rows
        assert (seen, result.warnings) == (unbroken[: 4 * stop], [])


def noisy(label):
    """Return a sample with unseeded noise as its input."""
    return np.random.default_rng().random(3), label


class Unlabelled(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + np.random.default_rng().random(1) / 2


def over_a_list():
    rows = list(range(12))
    return rt.Shards(lambda _: DataLoader(list(map(noisy, rows)), 4))


# Each entry builds the data, and extracts the sample numbers from a batch.
AUGMENTED = {
    "stream": (lambda: DataLoader(Calling(lambda: map(noisy, range(12))), 4), lambda b: b[1]),
    "shards": (over_a_list, lambda batch: batch[1]),
    "no labels": (lambda: Passing(Unlabelled(), 4), lambda batch: batch.long()),
}


def assert_augmented_data_resumes(trainer, kind):
    data, rows = AUGMENTED[kind]
    seen = []
    for stop in (2, 3, 5, 6):
        more, result = seen_by(trainer(name="r", **until(stop)), data(), rows=rows)
        seen += more
        assert result.warnings == []
    assert seen == 2 * list(range(12))


# The cases that tests/unit runs.
QUICK_STATEFUL_DATA = ["global list", "names"]
QUICK_RANDOMLY_SEEDED = ["generator"]
QUICK_AUGMENTED = ["stream"]
