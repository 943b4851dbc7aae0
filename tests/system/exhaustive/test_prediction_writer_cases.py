"""Written predictions under FSDP, and streams of other lengths and on several workers.

The representative cases are in tests/unit/train/test_prediction_writer.py.
"""

import helpers
import pytest
from cases.prediction_writer import (
    EACH_STREAM,
    assert_other_streams_are_refused,
    assert_written_rows_equal_returned,
)


@pytest.mark.parametrize(("data", "workers", "strategy"), [(helpers.loader(41, 4), 3, "fsdp")])
def test_written_rows_equal_the_returned_predictions(trainer, tmp_path, data, workers, strategy):
    assert_written_rows_equal_returned(trainer, tmp_path, data, workers, strategy)


@EACH_STREAM
@pytest.mark.parametrize(("workers", "length"), [(0, 40), (2, 5)])
def test_streams_are_compared_by_all_their_batches(trainer, tmp_path, make_data, workers, length):
    assert_other_streams_are_refused(trainer, tmp_path, make_data, workers, length)
