"""Checks of the Parquet files that `predict(output=)` writes."""

import helpers
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader, IterableDataset

import raytrainer as rt


def read(path):
    """Return the written columns, in the order of the index."""
    return pq.read_table(path).sort_by("index").to_pydict()


def assert_written_rows_equal_returned(trainer, tmp_path, data, workers, strategy):
    """Assert that `predict` writes the rows that it otherwise returns."""
    runner = trainer(workers=workers, strategy=strategy)
    learner = helpers.learner(micro_batch_size=1)
    path = runner.predict(learner, data, output=tmp_path / "out")
    expected = runner.predict(learner, data)
    assert path == str(tmp_path / "out")
    assert read(path) == {"index": list(range(len(expected))), "preds": expected.tolist()}
    assert len(rt.ParquetDataset(path)) == len(expected)


class Stream(IterableDataset):
    """Yields the given numbers, and has no length."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


EACH_STREAM = pytest.mark.parametrize(
    "make_data",
    [
        lambda numbers: DataLoader(Stream(numbers), 2),
        lambda numbers: rt.Shards(lambda shard: DataLoader(numbers, 2)),
        lambda numbers: rt.WholeBatches(DataLoader(Stream(numbers), 2)),
    ],
)


def assert_other_streams_are_refused(trainer, tmp_path, make_data, workers, length):
    """Predict a stream, and assert that its folder refuses any other and stays unchanged."""
    learner, numbers = helpers.learner(predict_step=lambda model, batch: batch), list(range(length))
    for _ in range(2):
        trainer(workers=workers).predict(learner, make_data(numbers), output=tmp_path)
    before = helpers.stored_bytes(tmp_path)
    assert read(tmp_path)["preds"][:length] == numbers
    for other in ([9, *numbers[1:]], [*numbers[:-1], 99], numbers * 2, [*numbers, 9], numbers[:-2]):
        with pytest.raises(rt.ConfigError, match="another job's predictions"):
            trainer(workers=workers).predict(learner, make_data(other), output=tmp_path)
        assert helpers.stored_bytes(tmp_path) == before
