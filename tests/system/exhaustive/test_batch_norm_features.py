"""Global BatchNorm with mixed precision, second derivatives, phases and replay.

The oracle is the plain loop, one process, or the recorded step. The representative cases are in
tests/unit/distributed/test_batch_norm.py.
"""

from functools import partial

import helpers
import pytest
import torch
import torch.nn.functional as F
from cases.batch_norm import (
    TOLERANCE,
    assert_matches_plain_loop,
    block,
    float64_data,
    normed_model,
)
from torch import nn

import raytrainer as rt


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_matches_one_process(trainer, precision):
    def step(model, batch):
        return helpers.mse(model, batch).loss / 16  # Else fp16 overflows, and skips steps.

    model = partial(normed_model, dtype=torch.float32)
    batches = float64_data(48, dtype=torch.float32)
    learner = helpers.learner(model=model, step=step, precision=precision)
    single, distributed = (trainer(workers=n).fit(learner, batches) for n in (0, 3))
    assert not any(rt.open_run(distributed.path).steps()["skipped"].to_pylist())
    helpers.assert_close(distributed.model, single.model, 1e-2 if precision == "bf16" else 2e-3)


def test_gradient_penalty_matches_the_plain_loop(trainer):
    def step(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (gradients,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
        return helpers.mse(model, batch).loss + 0.1 * gradients.square().mean()

    assert_matches_plain_loop(trainer, float64_data(19), settings={"workers": 4}, step=step)


def test_phases_match_one_process(trainer):
    def critic(model, batch):
        generated = model["generator"](batch[0]).detach()
        return (model["critic"](generated) - model["critic"](batch[0]) + 1).square().mean()

    def generator(model, batch):
        return model["critic"](model["generator"](batch[0])).square().mean()

    learner = rt.Learner(
        model=lambda: nn.ModuleDict({"generator": block().double(), "critic": normed_model()}),
        phases=[
            rt.Phase("critic", critic, lambda model: helpers.sgd(model["critic"])),
            rt.Phase("generator", generator, lambda model: helpers.sgd(model["generator"])),
        ],
    )
    single, distributed = (trainer(workers=n).fit(learner, float64_data(18)).model for n in (0, 3))
    helpers.assert_close(distributed, single, TOLERANCE)


def test_replay_restores_the_forward_of_sync_batch_norm(trainer):
    learner = helpers.learner(model=partial(normed_model, nn.SyncBatchNorm))
    runner = trainer(workers=2)
    forward = nn.SyncBatchNorm.forward
    runner.fit(learner, float64_data())
    assert runner.replay(learner, float64_data(), 2).warnings == []
    assert nn.SyncBatchNorm.forward is forward


def test_replay_pools_statistics_and_keeps_random_draws_and_attributes_by_rank(trainer):
    def model():
        return nn.Sequential(block(), nn.Dropout(0.3), block(), nn.Dropout(0.3), helpers.linear())

    def step(model, batch):
        model.targets = batch[1] + rt.context().rank
        return F.mse_loss(model(batch[0]), model.targets + rt.context().rank)

    learner = helpers.learner(model=model, step=step, grad_accumulation=2)
    runner = trainer(workers=3)
    rows = rt.open_run(runner.fit(learner, helpers.loader(42)).path).steps().to_pylist()
    replay = runner.replay(learner, helpers.loader(42), 3)
    assert replay.warnings == []
    assert [replay.loss, replay.run()] == pytest.approx([rows[2]["loss"]] * 2, rel=1e-5)
    norm = nn.utils.get_total_norm([parameter.grad for parameter in replay.model.parameters()])
    assert norm.item() == pytest.approx(rows[2]["grad_norm"], rel=1e-5)
