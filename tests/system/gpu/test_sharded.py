"""FSDP over NCCL."""

import fault_injection
import gpus
import helpers
import pytest
import torch
from gpus import assert_close, learner, loader, plain_loop
from test_gpu_faults import assert_recovers, before_collective, strike
from torch import nn

import raytrainer as rt


def deep():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3))
    return nn.Sequential(*blocks, nn.Linear(16, 4))


@pytest.mark.parametrize(
    "strategy", [rt.FSDP(), rt.FSDP(replicas=2, reshard=False), rt.FSDP(offload=True)], ids=str
)
def test_idle_workers_and_a_penalty_on_all_parameters(trainer, strategy):
    def step(model, batch):
        return gpus.step(model, batch) + 0.01 * sum(p.square().sum() for p in model.parameters())

    parts = learner(model=deep, step=step, micro_batch_size=3, grad_checkpointing=True)
    parts.clip_norm, data = 0.5, loader(34)
    result = trainer(workers=4, strategy=strategy).fit(parts, data, loader(5))
    assert_close(result.model, plain_loop(data, clip_norm=0.5, model=deep, step=step))


@pytest.mark.parametrize("precision", gpus.HALF)
def test_half_precision_is_that_of_ddp(trainer, precision):
    parts = learner(model=deep, precision=precision, ema=0.5)
    models = (trainer(workers=2, strategy=s).fit(parts, loader(64)).model for s in ("fsdp", "ddp"))
    assert_close(*models)


def test_a_device_holds_its_share_and_with_offload_none(trainer, tmp_path):
    def large():
        return nn.Sequential(nn.Linear(16, 256), *(nn.Linear(256, 256) for _ in range(16)))

    def held(strategy):
        notes = helpers.Notes(tmp_path / str(strategy))
        note = helpers.At(2, lambda _: notes.add(torch.cuda.memory_allocated()), rank=0)
        trainer(workers=4, strategy=strategy, callbacks=[note]).fit(
            learner(model=large), loader(32)
        )
        return notes.rows()[0][0]

    offloaded, sharded, whole = map(held, (rt.FSDP(offload=True), "fsdp", "ddp"))
    weights = 16 * 256 * 256 * 4  # With their gradients and momentum, thrice as much.
    assert sharded - offloaded == pytest.approx(3 * weights / 4, rel=0.2)
    assert whole - offloaded >= 2.9 * weights


def test_an_error_within_a_block_is_named_and_the_run_is_saved(trainer):
    class Brittle(nn.Linear):
        def forward(self, inputs):
            if (rt.context().step, rt.context().rank) == (3, 1):
                raise KeyError("brittle")
            return super().forward(inputs)

    parts = learner(model=lambda: nn.Sequential(deep(), Brittle(4, 4), Brittle(4, 4)))
    with pytest.raises(rt.TrainingError, match=r"Worker 1 failed.*brittle.*step 2 stands"):
        trainer(workers=3, strategy="fsdp").fit(parts, loader())


@pytest.mark.parametrize(
    "nth", [0, pytest.param(5, marks=gpus.simulated)], ids=["hook", "backward"]
)
def test_a_worker_is_killed_and_no_garbage_is_kept(trainer, tmp_path, nth):
    blow = strike(
        tmp_path, before_collective(nth, fault_injection.kill) if nth else fault_injection.kill
    )
    often = rt.Recovery(spare_every=rt.Every(steps=2))
    assert_recovers(trainer, blow, saying="Worker 1 died", strategy="fsdp", recovery=often)
