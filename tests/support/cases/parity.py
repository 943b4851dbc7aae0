"""Checks that a setting of workers, strategy and microbatches gives one process's result."""

import helpers
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError

import raytrainer as rt


def weighted_step(model, batch):
    """Return a mean in which each sample has its own loss weight."""
    inputs, targets, weights = batch
    preds = model(inputs)
    loss = (((preds - targets) ** 2).mean(1) * weights).sum() / weights.sum()
    return rt.Output(loss, weight=weights.sum(), preds=preds, targets=targets)


def assert_setting_matches_plain_loop(
    trainer, weights, batch_size, accumulation, micro, workers, strategy, deterministic
):
    """Assert the plain loop's weights, losses and metrics. `weights` has one for each sample."""
    data = TensorDataset(*helpers.regression(len(weights)).tensors, torch.tensor(weights))
    learner = helpers.learner(
        step=weighted_step, grad_accumulation=accumulation, micro_batch_size=micro
    )
    result = trainer(
        epochs=2,
        workers=workers,
        strategy=strategy,
        deterministic=deterministic and micro is not None and strategy != "fsdp",
        metrics={"error": MeanAbsoluteError()},
    ).fit(learner, DataLoader(data, batch_size), DataLoader(data, batch_size))

    outputs = []

    def recording(model, batch):
        outputs.append(weighted_step(model, batch))
        return outputs[-1]

    step_batches = DataLoader(data, batch_size * accumulation)
    model = helpers.plain_loop(step_batches, step=recording, epochs=2)
    helpers.assert_close(result.model, model, 1e-5)
    for split, seen in (
        ("train", outputs[len(step_batches) :]),
        ("valid", [weighted_step(model, data.tensors)]),
    ):
        loss = sum(o.loss * o.weight for o in seen) / sum(weights)
        error = torch.cat([o.preds - o.targets for o in seen]).abs().mean()
        actual = [result.metrics[f"{split}/{name}"] for name in ("loss", "error")]
        assert actual == pytest.approx([loss.item(), error.item()], rel=1e-4, abs=1e-6)


def assert_same_bits_on_any_worker_count(trainer, strategy, worker_counts):
    """Assert that a deterministic run depends on its seed, but not on the number of workers."""
    learner = helpers.learner(
        model=helpers.noisy_model, optimizer=helpers.adamw, micro_batch_size=3, grad_accumulation=2
    )
    train, valid = DataLoader(helpers.Noisy(50), 16, shuffle=True), DataLoader(helpers.Noisy(9), 4)
    first, *others = (
        trainer(workers=workers, deterministic=True, epochs=4, strategy=strategy).fit(
            learner, train, valid
        )
        for workers in worker_counts
    )
    for other in others:
        helpers.assert_same_bits(other.model, first.model)
        assert other.history == first.history
    reseeded = trainer(deterministic=True, epochs=4, seed=1).fit(learner, train, valid)
    assert reseeded.history != first.history
