"""What the tests on GPUs share. It needs neither Ray nor MLflow."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
SIMULATED = "FAKECUDA" in os.environ

needed = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
real = pytest.mark.skipif(SIMULATED, reason="the simulator lacks these kernels")
simulated = pytest.mark.skipif(not SIMULATED, reason="only the simulator can bring this about")


def loader(samples=128, **options):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(samples, 16, generator=generator)
    return DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), 16, **options)


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 4))


def step(model, batch):
    assert all(tensor.is_cuda for tensor in batch)
    return F.cross_entropy(model(batch[0]), batch[1])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def learner(**settings):
    return rt.Learner(**{"model": network, "step": step, "optimizer": sgd, **settings})


def plain_loop(data, epochs=1, precision="fp32", clip_norm=None, model=network, step=step):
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
