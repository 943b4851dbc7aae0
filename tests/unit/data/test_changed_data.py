"""Tests how a resume or a branch tells its own data from other data, and from data that moved."""

import itertools

import helpers
import pytest
import torch
from cases.spanning_iterators import (
    QUICK_RESUMES,
    Endless,
    assert_spanning_iterator_resumes,
    write_numbers,
)
from custom_objects import seen_by
from torch.utils.data import DataLoader, IterableDataset, Subset, WeightedRandomSampler

import raytrainer as rt


class Cursor(IterableDataset):
    """Streams the next eight lines of a file in each epoch."""

    def __init__(self, path):
        self.path, self.done = str(path), 0

    def __iter__(self):
        with open(self.path) as lines:
            rows = list(map(int, lines))[self.done :][:8]
        self.done += 8
        return iter(rows)


class Cached(IterableDataset):
    """Streams the first eight lines of a file, which it reads once."""

    def __init__(self, path):
        self.path, self.rows = str(path), None

    def __iter__(self):
        if self.rows is None:
            with open(self.path) as lines:
                self.rows = list(map(int, lines))[:8]
        return iter(self.rows)


@pytest.mark.parametrize(
    ("dataset_class", "file", "first", "expected", "warned"),
    [
        (Cursor, "old", 0, 8, False),
        (Cursor, "new", 100, 100, True),
        (Cached, "new", 100, 100, True),
        (Cached, "old", 100, 100, True),
    ],
)
def test_branch_restores_loader_state_only_for_the_same_data(
    trainer, tmp_path, dataset_class, file, first, expected, warned
):
    _, old = seen_by(trainer(), DataLoader(dataset_class(write_numbers(tmp_path / "old")), 4))
    data = DataLoader(dataset_class(write_numbers(tmp_path / file, first)), 4)
    seen, result = seen_by(trainer(epochs=2), data, resume_from=old.path)
    assert seen == list(range(expected, expected + 8))
    assert ["starts afresh" in warning for warning in result.warnings] == [True] * warned


@pytest.mark.parametrize(("kind", "stop"), QUICK_RESUMES)
def test_iterator_that_spans_epochs_resumes(trainer, tmp_path, request, kind, stop):
    assert_spanning_iterator_resumes(trainer, tmp_path, request, kind, stop)


def test_exact_streams_false_skips_the_replay_of_earlier_epochs(trainer):
    for epochs in (1, 2):
        run_trainer = trainer(name="r", epochs=epochs, recovery=rt.Recovery(exact_streams=False))
        seen, result = seen_by(run_trainer, DataLoader(Endless(itertools.cycle(range(40))), 4))
    assert seen == list(range(8))
    assert "has forgotten them" in result.warnings[0]


def test_stream_may_move_to_another_folder(trainer):
    def data(folder):
        class Files(IterableDataset):
            def __iter__(self):
                return ((number, f"/scratch/{folder}/{number}.jpg") for number in range(16))

        return DataLoader(Files(), 4)

    seen_by(trainer(name="r", max_steps=2), data("job-1"), rows=lambda batch: batch[0])
    seen, result = seen_by(trainer(name="r"), data("job-2"), rows=lambda batch: batch[0])
    assert (seen, result.warnings) == (list(range(8, 16)), [])


def test_different_subset_is_refused(trainer):
    def fit(epochs, first):
        data = DataLoader(Subset(helpers.Noisy(22), range(first, first + 20)), 8)
        trainer(name="r", epochs=epochs).fit(helpers.learner(), data)

    fit(1, 0)
    with pytest.raises(rt.ConfigError, match="other"):
        fit(2, 2)


def test_changed_sampler_weights_too_large_to_save_are_refused(trainer):
    def fit(epochs):
        sampler = WeightedRandomSampler(torch.ones(600_000), 8)
        steer = helpers.At(2, lambda _: sampler.weights[10:].zero_())
        data = DataLoader(range(600_000), 4, sampler=sampler)
        seen_by(trainer(name="r", epochs=epochs, callbacks=[steer]), data)

    fit(1)
    with pytest.raises(rt.ConfigError, match="weights had been changed, but could not be saved"):
        fit(2)
