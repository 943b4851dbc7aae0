"""Tests the fingerprints of samples, and how the samples of a ready-made batch are counted."""

import decimal
import zlib
from collections import deque
from pathlib import Path

import helpers
import numpy as np
import pytest
import torch

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.utils.pytree import combine_fingerprints, fingerprint, is_same_fingerprint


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


def test_different_values_have_different_fingerprints():
    fingerprints = list(map(fingerprint, values()))
    assert len(set(fingerprints)) == len(fingerprints)
    assert fingerprints == list(map(fingerprint, values()))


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


@pytest.mark.parametrize("wrap", [rt.WholeBatches, lambda b: rt.Shards(lambda _: b)])
@pytest.mark.parametrize("form", BATCH_FORMS)
def test_ready_made_batches_are_weighted_by_their_samples(trainer, form, wrap):
    make_batch, get_images = BATCH_FORMS[form]
    assert mean_losses(trainer, wrap([make_batch([0.0] * 4), make_batch([10.0])]), get_images) == (
        2,
        2,
    )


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
