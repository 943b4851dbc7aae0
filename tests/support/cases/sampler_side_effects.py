"""Samplers that set attributes of their dataset, and checks against the plain loop."""

from types import SimpleNamespace

import helpers
import torch
from custom_objects import seen_by
from torch.utils.data import DataLoader, Dataset, Subset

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


def assert_processes_receive_settings(trainer, kind):
    data = loader(kind, num_workers=1, persistent_workers=True)
    assert seen_by(trainer(epochs=2), data)[0] == plain_samples(loader(kind))


def assert_settings_survive_resume(trainer, kind, stop, fresh):
    data = loader(kind)
    limit = {"epochs": 1} if stop == 4 else {"epochs": 2, "callbacks": [helpers.stop_at(stop)]}
    first, _ = seen_by(trainer(name="r", **limit), data)
    rest, result = seen_by(trainer(name="r", epochs=2), loader(kind) if fresh else data)
    assert (first + rest, result.warnings) == (plain_samples(loader(kind)), [])


# The setter, the step to stop at, and whether the run resumes with new objects.
RESUMES = [
    (kind, stop, fresh)
    for kind in ("only once", "cumulative", "tensor", "replaced part")
    for stop, fresh in ((2, False), (4, True), (4, False), (6, True), (6, False))
]
QUICK_RESUMES = [("only once", 4, True), ("cumulative", 2, False), ("replaced part", 6, True)]
