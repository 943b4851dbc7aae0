"""Iterators that go on from one epoch to the next, and the check that they resume."""

import itertools
from dataclasses import dataclass

from custom_objects import seen_by
from torch.utils.data import DataLoader, IterableDataset


def write_numbers(path, first=0):
    """Write 40 consecutive numbers to a file, and return its path."""
    path.write_text("".join(f"{first + number}\n" for number in range(40)))
    return path


class Endless(IterableDataset):
    """Streams the next eight items of one iterator in each epoch."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(int, itertools.islice(self.rows, 8))


@dataclass(slots=True)
class Slotted:
    """Samples the next eight indices in each epoch, and counts in a slot."""

    done: int = 0

    def __iter__(self):
        self.done += 8
        return iter(range(self.done - 8, self.done))


def assert_spanning_iterator_resumes(trainer, tmp_path, request, kind, stop):
    def data():
        if kind == "slots":
            return DataLoader(range(40), 4, sampler=Slotted())
        request.addfinalizer((file := write_numbers(tmp_path / "rows").open()).close)
        loader = iter(DataLoader(range(40), None))
        rows = {"cycle": itertools.cycle(range(40)), "file": file, "loader": loader}
        return DataLoader(Endless(rows[kind]), 4)

    limit = {"epochs": 3, "max_steps": stop} if stop % 2 else {"epochs": stop // 2}
    before, _ = seen_by(trainer(name="r", **limit), data())
    after, result = seen_by(trainer(name="r", epochs=3), data())
    assert (before + after, result.warnings) == (list(range(24)), [])


RESUMES = list(itertools.product(["cycle", "file", "slots", "loader"], [2, 3, 4]))
QUICK_RESUMES = [("cycle", 3), ("file", 4), ("slots", 2)]
