"""A resume or a branch tells the data that it had from other data, and from data that moved."""

import itertools
from dataclasses import dataclass

import helpers
import pytest
import torch
from custom_objects import seen_by
from torch.utils.data import DataLoader, IterableDataset, Subset, WeightedRandomSampler

import raytrainer as rt


class Cursor(IterableDataset):
    def __init__(self, path):
        self.path, self.done = str(path), 0

    def __iter__(self):
        with open(self.path) as lines:
            rows = list(map(int, lines))[self.done :][:8]
        self.done += 8
        return iter(rows)


class Cached(IterableDataset):
    def __init__(self, path):
        self.path, self.rows = str(path), None

    def __iter__(self):
        if self.rows is None:
            with open(self.path) as lines:
                self.rows = list(map(int, lines))[:8]
        return iter(self.rows)


def written(path, first=0):
    path.write_text("".join(f"{first + number}\n" for number in range(40)))
    return path


@pytest.mark.parametrize(
    ("kind", "file", "first", "expected", "warned"),
    [
        (Cursor, "old", 0, 8, False),
        (Cursor, "new", 100, 100, True),
        (Cached, "new", 100, 100, True),
        (Cached, "old", 100, 100, True),
    ],
)
def test_a_branch_gives_no_other_data_the_old_ones_memory(
    trainer, tmp_path, kind, file, first, expected, warned
):
    _, old = seen_by(trainer(), DataLoader(kind(written(tmp_path / "old")), 4))
    data = DataLoader(kind(written(tmp_path / file, first)), 4)
    seen, result = seen_by(trainer(epochs=2), data, resume_from=old.path)
    assert seen == list(range(expected, expected + 8))
    assert ["starts afresh" in warning for warning in result.warnings] == [True] * warned


class Endless(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(int, itertools.islice(self.rows, 8))


@dataclass(slots=True)
class Slotted:
    done: int = 0

    def __iter__(self):
        self.done += 8
        return iter(range(self.done - 8, self.done))


@pytest.mark.parametrize("stop", [2, 3, 4])
@pytest.mark.parametrize("kind", ["cycle", "file", "slots", "loader"])
def test_what_goes_on_from_pass_to_pass_resumes(trainer, tmp_path, request, kind, stop):
    def data():
        if kind == "slots":
            return DataLoader(range(40), 4, sampler=Slotted())
        request.addfinalizer((file := written(tmp_path / "rows").open()).close)
        loader = iter(DataLoader(range(40), None))
        rows = {"cycle": itertools.cycle(range(40)), "file": file, "loader": loader}
        return DataLoader(Endless(rows[kind]), 4)

    limit = {"epochs": 3, "max_steps": stop} if stop % 2 else {"epochs": stop // 2}
    before, _ = seen_by(trainer(name="r", **limit), data())
    after, result = seen_by(trainer(name="r", epochs=3), data())
    assert (before + after, result.warnings) == (list(range(24)), [])


def test_earlier_passes_are_not_read_again_if_that_is_waived(trainer):
    for epochs in (1, 2):
        fitting = trainer(name="r", epochs=epochs, recovery=rt.Recovery(exact_streams=False))
        seen, result = seen_by(fitting, DataLoader(Endless(itertools.cycle(range(40))), 4))
    assert seen == list(range(8))
    assert "has forgotten them" in result.warnings[0]


def test_a_stream_may_move_to_another_folder(trainer):
    def data(folder):
        class Files(IterableDataset):
            def __iter__(self):
                return ((number, f"/scratch/{folder}/{number}.jpg") for number in range(16))

        return DataLoader(Files(), 4)

    seen_by(trainer(name="r", max_steps=2), data("job-1"), rows=lambda batch: batch[0])
    seen, result = seen_by(trainer(name="r"), data("job-2"), rows=lambda batch: batch[0])
    assert (seen, result.warnings) == (list(range(8, 16)), [])


def test_a_split_that_comes_out_otherwise_is_refused(trainer):
    def fit(epochs, first):
        data = DataLoader(Subset(helpers.Noisy(22), range(first, first + 20)), 8)
        trainer(name="r", epochs=epochs).fit(helpers.learner(), data)

    fit(1, 0)
    with pytest.raises(rt.ConfigError, match="other"):
        fit(2, 2)


def test_weights_of_a_sampler_that_are_too_many_to_save_are_refused(trainer):
    def fit(epochs):
        sampler = WeightedRandomSampler(torch.ones(600_000), 8)
        steer = helpers.At(2, lambda _: sampler.weights[10:].zero_())
        data = DataLoader(range(600_000), 4, sampler=sampler)
        seen_by(trainer(name="r", epochs=epochs, callbacks=[steer]), data)

    fit(1)
    with pytest.raises(rt.ConfigError, match="weights had been changed, but could not be saved"):
        fit(2)
