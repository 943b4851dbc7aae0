"""Tests the batch limits and `fast_dev_run` with `RayData`, on real workers."""

import helpers
import pytest
from ray_datasets import equivalent_loader, ranged

import raytrainer as rt

pytestmark = pytest.mark.usefixtures("pool")


def test_limited_epochs_read_the_first_batches(trainer, tmp_path):
    def step(model, batch):
        return helpers.mse(model, (batch["x"], batch["y"]))

    inputs = (
        helpers.learner(step=step),
        *(rt.RayData(ranged(40, 4), batch_size=4) for _ in range(2)),
    )
    settings = {"workers": 2, "epochs": 2, "limit_train_batches": 3, "limit_valid_batches": 2}
    assert trainer(fast_dev_run=True, **settings).fit(*inputs).steps == 1
    assert not (tmp_path / "runs").exists()
    result = trainer(**settings).fit(*inputs)
    helpers.assert_close(result.model, helpers.plain_loop(equivalent_loader(12, 4), epochs=2))
    loss = helpers.mse(result.model, next(iter(equivalent_loader(8, 8)))).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(loss)
