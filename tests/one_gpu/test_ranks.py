"""Runs two and four ranks over NCCL on one GPU, without Ray. The oracle is a plain loop."""

import contextlib
import threading
from datetime import timedelta

import gpus
import helpers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpus import assert_close, block_network, learner, loader, plain_loop
from torch import nn

import raytrainer as rt
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.distributed.rendezvous import Rendezvous
from raytrainer.distributed.torch_process_group import TorchProcessGroup
from raytrainer.tracking.timers import ActivityTimer

pytestmark = gpus.needs_gpu

PATIENCE = timedelta(seconds=helpers.PATIENCE_SECONDS)
LENGTH = 1 << 20  # An all-reduce of so many numbers takes several of NCCL's chunks.


@pytest.fixture(scope="module", params=[2, 4], ids=["two_ranks", "four_ranks"])
def rank_count(request):
    return request.param


@contextlib.contextmanager
def connected(port, generation, rank, size):
    """Connect a process group and torch's default group, as a Ray worker does in a generation."""

    def store():
        return dist.PrefixStore(str(generation), dist.TCPStore("127.0.0.1", port, timeout=PATIENCE))

    device = torch.device("cuda", 0)
    rendezvous = Rendezvous(
        rank=rank, size=size, store=store, address="127.0.0.1", timeout=PATIENCE
    )
    with contextlib.closing(TorchProcessGroup(rendezvous, device, ActivityTimer(), True)) as group:
        group.connect()
        group.become_default(device)
        yield group


def sums_of_ranks(group):
    """All-reduce each rank's number from 1, in both groups. Return the distinct sums."""
    ours, default = (torch.full([LENGTH], group.rank + 1.0, device="cuda") for _ in range(2))
    group.all_reduce(ours)
    dist.all_reduce(default)
    group.confirm_collectives()
    return set(torch.cat([ours, default]).cpu().unique().tolist())


@pytest.mark.parametrize("fault", ["absent", "killed"])
def test_abort_frees_the_ranks_that_wait_for_a_peer_and_all_reconnect(ranks, expect_nccl, fault):
    """The test decides when to abort, as the driver does on Ray."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=PATIENCE, wait_for_workers=False)
    port, size, lost = store.port, ranks.size, 1

    def all_reduce_without_one_rank(rank):
        signals, listener = (dist.TCPStore("127.0.0.1", port, timeout=PATIENCE) for _ in range(2))
        with connected(port, 1, rank, size) as group:
            sums, is_broken = sums_of_ranks(group), False
            aborter = threading.Thread(target=lambda: (listener.wait(["abort"]), group.abort()))
            aborter.start()
            if rank != lost:
                wait = group.start_all_reduce(torch.ones(LENGTH, device="cuda"))
            signals.add("waiting", 1)
            try:
                if rank != lost:
                    wait()
                    group.confirm_collectives()
            except GroupBrokenError:
                is_broken = True
            aborter.join()
            return sums, is_broken

    def reconnect(rank):
        with connected(port, 2, rank, size) as group:
            return sums_of_ranks(group), group.transport

    ranks.start(all_reduce_without_one_rank)
    helpers.wait_until(lambda: store.add("waiting", 0) == size or ranks.has_reply())
    if fault == "killed":
        ranks.replace(lost)
    store.set("abort", "")
    survivors = [rank for rank in range(size) if rank != lost or fault == "absent"]
    total = {size * (size + 1) / 2}
    assert ranks.results(survivors) == [(total, rank != lost) for rank in survivors]
    sums, transports = zip(*ranks.run(reconnect), strict=True)
    expect_nccl(transports)
    assert sums == (total,) * size


STRATEGIES = ["ddp", "zero1", "fsdp", pytest.param(rt.FSDP(replicas=2), id="fsdp_replicas")]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_training_and_validation_match_a_plain_loop(fit, strategy):
    """The last batch has two samples, so two of four ranks are idle in its step."""
    train, valid = loader(50), loader(37)
    gpu_learner = learner(model=block_network, clip_norm=0.5, micro_batch_size=3)
    result = fit(gpu_learner, train, valid, strategy=strategy)
    expected = plain_loop(train, clip_norm=0.5, model=block_network)
    assert_close(result.model, expected)
    inputs, targets = valid.dataset.tensors
    loss = F.cross_entropy(expected(inputs), targets).item()
    assert result.metrics["valid/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_collectives_that_overlap_the_backward_pass_match_a_plain_loop(fit, strategy):
    result = fit(learner(model=gpus.wide_network), loader(64), strategy=strategy)
    assert_close(result.model, plain_loop(loader(64), model=gpus.wide_network))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_batch_norm_sees_the_global_batch(fit, strategy):
    def model():
        return nn.Sequential(nn.BatchNorm1d(16), gpus.network(), nn.BatchNorm1d(4))

    result = fit(learner(model=model), loader(54), strategy=strategy)
    assert_close(result.model, plain_loop(loader(54), model=model))


def test_fsdp_in_bf16_resumes_with_the_same_bits(fit):
    def train(name, steps):
        noisy = learner(model=lambda: gpus.network(dropout=0.3), precision="bf16")
        return fit(noisy, loader(shuffle=True), name=name, max_steps=steps, strategy="fsdp").model

    expected = train("uninterrupted", 4)
    train("resumed", 2)
    helpers.assert_same_bits(train("resumed", 4), expected)
