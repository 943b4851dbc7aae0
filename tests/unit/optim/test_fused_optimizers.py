"""Tests fused optimizers, whose kernels walk a parameter and its state in memory order."""

import fault_injection
import helpers
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

STEPS = 6


def model():
    """Return a model with a channels-last weight and a transposed one."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 1)
    layers[2].weight = nn.Parameter(layers[2].weight.detach().T.contiguous().T)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)


def loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def loader():
    generator = torch.Generator().manual_seed(0)
    shapes = (8 * STEPS, 3, 3, 3), (8 * STEPS, 1)
    return DataLoader(TensorDataset(*(torch.randn(s, generator=generator) for s in shapes)), 8)


def fit(trainer, steps, **settings):
    learner = helpers.learner(model=model, step=loss, optimizer=optimizer, micro_batch_size=4)
    return trainer(max_steps=steps, name="fused", **settings).fit(learner, loader())


def assert_matches_plain_loop(result):
    plain = model()
    adamw = optimizer(plain)
    for batch in loader():
        loss(plain, batch).backward()
        adamw.step()
        adamw.zero_grad()
    torch.testing.assert_close(result.model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("workers", "strategy"), [(0, "ddp"), (2, "ddp"), (2, "zero1"), (2, "main"), (2, "fsdp")]
)
def test_resumed_run_matches_the_plain_loop(trainer, workers, strategy):
    fit(trainer, STEPS // 2, workers=workers, strategy=strategy)
    assert_matches_plain_loop(fit(trainer, STEPS, workers=workers, strategy=strategy))


@pytest.mark.parametrize("workers", [0, 2])
def test_deterministic_run_matches_the_plain_loop(trainer, workers):
    assert_matches_plain_loop(fit(trainer, STEPS, workers=workers, deterministic=True))


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "fsdp"])
@pytest.mark.parametrize("fault", [fault_injection.kill, fault_injection.preempt])
def test_replaced_worker_changes_nothing(trainer, tmp_path, strategy, fault):
    strike = fault_injection.Strike(tmp_path / "fault", fault, "on_step_end", step=3, rank=1)
    assert_matches_plain_loop(fit(trainer, STEPS, workers=2, strategy=strategy, callbacks=[strike]))
