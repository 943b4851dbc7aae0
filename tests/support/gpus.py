"""Models, data, markers and a plain loop for the GPU tests. Needs neither Ray nor MLflow."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
SIMULATED = "FAKECUDA" in os.environ

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
real_only = pytest.mark.skipif(SIMULATED, reason="the simulator lacks these kernels")
simulated_only = pytest.mark.skipif(
    not SIMULATED, reason="only the simulator can inject this fault or event"
)


def loader(samples=128, **options):
    """Return a loader of a four-class problem, in batches of 16."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(samples, 16, generator=generator)
    return DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), 16, **options)


def network(dropout=0.0):
    """Return a small MLP that always starts from the same weights."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 4))


def block_network():
    """Return an MLP of three blocks, which FSDP shards one by one."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3))
    return nn.Sequential(*blocks, nn.Linear(16, 4))


def wide_network():
    """Return a model whose gradients fill several buckets, and that has an unused parameter."""
    torch.manual_seed(0)
    sizes = [(16, 600), (600, 600), (600, 600), (600, 4)]
    model = nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(*size), nn.Tanh())))
    model.unused = nn.Parameter(torch.ones(3))
    return model


def step(model, batch):
    """Return the cross-entropy of a batch, which must be on the GPU already."""
    assert all(tensor.is_cuda for tensor in batch)
    return F.cross_entropy(model(batch[0]), batch[1])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def learner(**settings):
    return rt.Learner(**{"model": network, "step": step, "optimizer": sgd, **settings})


def plain_loop(data, epochs=1, precision="fp32", clip_norm=None, model=network, step=step):
    """Train on one GPU with plain PyTorch, and return the model on the CPU."""
    model = model().cuda()
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler(init_scale=1024, enabled=precision == "fp16")
    for batch in [*data] * epochs:
        with torch.autocast("cuda", HALF.get(precision), enabled=precision in HALF):
            loss = step(model, [tensor.cuda() for tensor in batch])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.cpu()


def assert_close(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
