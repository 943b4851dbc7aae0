"""Tests metric functions on microbatches of one sample and on large outputs.

The representative cases are in tests/unit/metrics/test_metric_functions.py.
"""

import helpers
import pytest
import torch.nn.functional as F
from cases.metric_functions import (
    assert_functions_cover_the_split,
    expected_metrics,
    full_batch_output,
    language,
    measured,
    sentences,
)


@pytest.mark.parametrize(("workers", "micro_batch_size"), [(0, 1)])
def test_each_function_gives_its_value_on_the_entire_split(trainer, workers, micro_batch_size):
    assert_functions_cover_the_split(trainer, workers, micro_batch_size)


def test_large_logits_are_neither_sent_nor_saved_for_a_mean(trainer):
    def step(model, batch):
        output = small_step(model, batch)
        output.preds = F.pad(output.preds, (0, 150_000))  # About 10 MB for each worker.
        return output

    data, (small_step, metrics) = sentences(), language()
    for callbacks in ([helpers.stop_at(5)], []):
        result = trainer(name="r", workers=2, metrics=metrics, callbacks=callbacks).fit(
            helpers.learner(step=step), data, data
        )
        assert len(helpers.stored_bytes(result.path)) < 1 << 20
    full_output = full_batch_output(small_step, data.collate_fn(data.dataset))
    assert measured(result.metrics) == expected_metrics(metrics, full_output)
