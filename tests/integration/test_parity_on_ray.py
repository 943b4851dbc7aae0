"""Each strategy and transport on real worker processes, against the plain loop."""

import block_models
import helpers
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import raytrainer as rt


@pytest.mark.parametrize("transport", ["shared memory", "Gloo"])
@pytest.mark.parametrize(("workers", "strategy"), [(3, "ddp"), (2, "zero1"), (3, "fsdp")])
def test_strategy_matches_the_plain_loop(trainer, monkeypatch, workers, strategy, transport):
    """The last batch has one sample, so it leaves all ranks but one idle."""
    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", "0" if transport == "Gloo" else "1")
    data, events = helpers.loader(17), helpers.Events()
    learner = block_models.learner(optimizer=helpers.sgd, micro_batch_size=2)
    result = trainer(workers=workers, strategy=strategy, progress=events).fit(learner, data, data)
    assert events.of(rt.RunStarted)[0].device == f"cpu, {transport}"
    expected = block_models.plain_loop(data, optimizer=helpers.sgd)
    helpers.assert_close(result.model, expected, 1e-5)
    loss = helpers.mse(expected, data.dataset.tensors).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(loss, rel=1e-5)


class ThreadCounts(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.get_num_threads()


def test_workers_get_the_requested_thread_count(trainer):
    learner = helpers.learner(step=lambda model, batch: batch.float().mean() + 0 * model.bias.sum())
    result = trainer(workers=2, threads=3).fit(learner, DataLoader(ThreadCounts(), 2))
    assert result.metrics["train/loss"] == 3
