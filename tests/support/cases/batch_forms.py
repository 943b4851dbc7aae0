"""Ready-made batches of many forms, and the check that their samples are counted."""

import decimal
from collections import deque
from pathlib import Path

import helpers
import numpy as np
import torch

import raytrainer as rt


class Plain:
    """Holds a value, and a reference to itself."""

    def __init__(self, value):
        self.value, self.itself = value, self


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def values():
    """Return values that are all different, but easy to confuse."""
    numbers = [
        [1, 23],
        [12, 3],
        [123],
        (1, 2, 3),
        [[1], [2, 3]],
        [[1, 2], [3]],
        [1.5, 2],
        [1.0, 52],
    ]
    others = [[None, 1], [1, None], [], [[]], {"a": 1}, {"b": 1}, ["a", "b"], ["ab"], [-1, 1]]
    zeros = [
        torch.zeros(2, 3),
        torch.zeros(3, 2),
        torch.zeros(6),
        torch.zeros(6, dtype=torch.int32),
    ]
    parts = [[torch.zeros(n), torch.zeros(6 - n)] for n in (1, 2)]
    kinds = (Plain, Slotted, decimal.Decimal, lambda n: Path(str(n)), lambda n: {n}, bytearray)
    kinds += (lambda n: deque([n]), lambda n: np.array([n], object), lambda n: Plain(Plain(n)))
    kinds += (lambda n: Plain(torch.tensor(n)), lambda n: torch.tensor([0, n]).to_sparse())
    return [*numbers, *others, *zeros, *parts, *(kind(n) for kind in kinds for n in (1, 2))]


def images(values, shape=(3, 2, 2)):
    return [torch.full(shape, value) for value in values]


# Each entry builds a batch from some values, and extracts its images again.
BATCH_FORMS = {
    "list": (images, lambda batch: batch),
    "list of vectors": (lambda v: images(v, (2,)), lambda batch: batch),
    "list of numbers": (lambda v: images(v, ()), lambda batch: batch),
    "dict": (lambda v: {"images": images(v, (5, 5))}, lambda batch: batch["images"]),
    "labelled": (lambda v: [images(v), torch.zeros(len(v))], lambda batch: batch[0]),
    "detection": (
        lambda v: (tuple(images(v)), tuple({"boxes": torch.zeros(3, 4)} for _ in v)),
        lambda batch: batch[0],
    ),
    "ragged": (
        lambda v: ([torch.full((n + 2,), value) for n, value in enumerate(v)],),
        lambda batch: batch[0],
    ),
    "samples": (lambda v: [(x, 1) for x in images(v)], lambda batch: [x for x, _ in batch]),
    "object": (lambda v: Plain(images(v)), lambda batch: batch.value),
    "views": (lambda v: [[torch.stack(images(v))] * 2, torch.tensor(v)], lambda batch: batch[1]),
    "constant": (lambda v: (torch.tensor(v), torch.tensor(v), torch.zeros(3)), lambda b: b[0]),
}


def mean_losses(trainer, batches, get_images, **output):
    """Fit with the images' mean as the loss. Return the training and the validation loss."""

    def step(model, batch):
        mean = torch.stack([image.mean() for image in get_images(batch)]).mean()
        return rt.Output(mean + 0 * model.weight.sum(), **{k: v(batch) for k, v in output.items()})

    result = trainer().fit(helpers.learner(step=step), batches, batches)
    assert result.warnings == []
    return result.metrics["train/loss"], result.metrics["valid/loss"]


WRAPPERS = {"whole": rt.WholeBatches, "shards": lambda batches: rt.Shards(lambda _: batches)}


def assert_weighted_by_samples(trainer, form, wrap):
    make_batch, get_images = BATCH_FORMS[form]
    batches = WRAPPERS[wrap]([make_batch([0.0] * 4), make_batch([10.0])])
    assert mean_losses(trainer, batches, get_images) == (2, 2)


CASES = [(form, wrap) for form in BATCH_FORMS for wrap in WRAPPERS]
QUICK_CASES = [("list", "whole"), ("detection", "shards"), ("views", "whole")]
