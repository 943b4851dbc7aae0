"""The tests' process group and back end on threads, against real Gloo and against one process."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import fault_injection
import helpers
import numpy as np
import pytest
import torch
import torch.distributed as dist
from cases.worker_loss import assert_kill_leaves_this_process_unchanged
from fault_injection import Strike
from recovery_checks import WRITE, reference_run
from thread_group import run_ranks
from thread_processes import SimulationError, unlocked_cached_properties
from torch.utils.data import DataLoader

import raytrainer as rt
from raytrainer.distributed import torch_process_group
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.distributed.rendezvous import Rendezvous
from raytrainer.distributed.state_transfer import broadcast_state
from raytrainer.distributed.torch_process_group import TorchProcessGroup
from raytrainer.tracking.timers import ActivityTimer

CPU = torch.device("cpu")
both_transports = pytest.mark.parametrize("shared_memory", [True, False])


def run_on_gloo(size, function, shared_memory):
    """Call `function(group)` on real groups, which run at the same time and talk over sockets."""
    store, finished = dist.HashStore(), threading.Barrier(size, timeout=60)

    def main(rank):
        options = {"address": "127.0.0.1", "timeout": timedelta(seconds=60)}
        rendezvous = Rendezvous(rank=rank, size=size, store=lambda: store, **options)
        group = TorchProcessGroup(rendezvous, CPU, ActivityTimer(), shared_memory)
        group.connect()
        result = function(group)
        finished.wait()
        group.close()
        return result

    with unlocked_cached_properties(), ThreadPoolExecutor(size) as threads:
        return list(threads.map(main, range(size)))


def every_collective(group):
    """Return the result of each. The numbers are whole, so a sum's order does not matter."""
    rank, size = group.rank, group.size

    def numbers(count):
        return torch.arange(float(count)) * (rank + 1) + rank

    summed, sent, gathered = numbers(5), numbers(6).view(2, 3).T, numbers(2 * size)
    buffer = group.buffer(7, torch.float32, CPU).copy_(numbers(7))
    first, second, scattered = numbers(3), numbers(4).long(), torch.empty(3)
    owned = {owner: [numbers(2), numbers(3)] for owner in range(size)}
    group.all_reduce(buffer)
    wait = group.start_all_reduce(summed)
    group.broadcast(sent, size - 1)
    wait()
    group.all_reduce_coalesced([first, second])
    group.start_all_gather(gathered)()
    group.start_reduce_scatter(scattered, numbers(3 * size))()
    group.broadcast_from_owners(owned)
    state = broadcast_state(group, {"weight": numbers(3)}, 1)
    tensors = [summed, sent, buffer, first, second, gathered, scattered, state["weight"]]
    return [
        group.transport,
        [tensor.tolist() for tensor in tensors],
        {owner: [tensor.tolist() for tensor in parts] for owner, parts in owned.items()},
        group.all_gather_object("x" * 1000 * rank),
        group.all_reduce_object(str(rank) * 300_000, lambda low, high: (low + high)[::2])[::9999],
        group.all_reduce_with_object(buffer, [rank], lambda low, high: low + high),
        buffer.tolist(),
        group.gather_object(rank),
        group.broadcast_object(rank, 1),
        [part.all_gather_object(rank) for part in group.split_into_grid(2 - size % 2)],
    ]


@both_transports
@pytest.mark.parametrize("size", [2, 3, 4])
def test_each_collective_matches_gloo(size, shared_memory):
    results = run_ranks(size, every_collective, shared_memory=shared_memory)
    assert results == run_on_gloo(size, every_collective, shared_memory)


@pytest.mark.parametrize("limit", [0, 1 << 20], ids=["unpadded", "padded"])
def test_values_of_different_lengths_are_gathered_on_rank_0(monkeypatch, limit):
    def gather(group):
        return group.gather_object("x" * 1000 * group.rank)

    monkeypatch.setattr(torch_process_group, "_PADDED_GATHER_BYTES", limit)
    expected = [["", "x" * 1000, "x" * 2000], [], []]
    assert run_ranks(3, gather) == run_on_gloo(3, gather, shared_memory=True) == expected


@both_transports
@pytest.mark.parametrize("end", ["abort", "close"])
def test_rank_that_waits_for_an_object_is_freed_by_an_abort_or_a_lost_peer(shared_memory, end):
    groups, connected = {}, threading.Barrier(2, timeout=60)

    def abandoned(group):
        groups[group.rank] = group
        connected.wait()
        if group.rank == 1:
            return groups[0].abort() if end == "abort" else group.close()
        with pytest.raises(GroupBrokenError):
            group.barrier()
        return "freed"

    assert run_on_gloo(2, abandoned, shared_memory) == ["freed", None]


@both_transports
def test_abort_frees_a_waiting_rank_as_on_gloo(shared_memory):
    def abandoned(group):
        buffer = group.buffer(4, torch.float32, CPU)
        if group.rank == 1:
            time.sleep(0.05)
            return None
        threading.Timer(0.01, group.abort).start()
        with pytest.raises(GroupBrokenError) as caught:
            group.all_reduce(buffer)
        return str(caught.value)

    results = run_ranks(2, abandoned, shared_memory=shared_memory)
    assert results == run_on_gloo(2, abandoned, shared_memory) == ["The group was aborted", None]


@both_transports
def test_mismatched_collectives_are_named(shared_memory):
    with pytest.raises(SimulationError, match=r"Mismatched collectives: .*\(2 x torch.float32"):
        run_ranks(2, lambda g: g.all_reduce(torch.ones(g.rank + 1)), shared_memory=shared_memory)


def test_deadlock_shows_where_each_rank_waits():
    with pytest.raises(SimulationError, match=r"(?s)Deadlock.*rank 1:.*all_gather_object"):
        run_ranks(2, lambda group: group.rank and group.all_gather_object(None))


def test_each_rank_has_its_own_global_generators():
    def draws(seed, between=lambda: None):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        between()
        return torch.rand(()).item(), random.random(), np.random.rand()  # noqa: NPY002

    results = run_ranks(3, lambda group: draws(group.rank, lambda: group.all_gather_object(None)))
    assert results == [draws(seed) for seed in range(3)]


def fit_with_noise(trainer, **settings):
    learner = helpers.learner(
        model=helpers.noisy_model, optimizer=helpers.adamw, micro_batch_size=2
    )
    data = DataLoader(helpers.Noisy(22), 8, shuffle=True)
    return trainer(epochs=2, deterministic=True, **settings).fit(learner, data, data)


@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "zero1"), (3, "ddp")])
def test_deterministic_run_has_the_bits_of_one_process(trainer, workers, strategy):
    result = fit_with_noise(trainer, workers=workers, strategy=strategy)
    single = reference_run(trainer, fit_with_noise)
    helpers.assert_same_bits(result.model, single.model)
    assert result.history == single.history


def test_killed_rank_is_replaced_and_this_process_is_unchanged(trainer, tmp_path):
    assert_kill_leaves_this_process_unchanged(trainer, tmp_path, "ddp", WRITE)


def test_elastic_run_shrinks_and_grows_back(trainer, tmp_path):
    from ray.train import ScalingConfig

    events, workers = helpers.Events(), ScalingConfig(num_workers=(1, 2))
    injector = Strike(tmp_path / "struck", fault_injection.kill, "on_step_end", step=2, rank=1)
    fault_injection.fit(trainer, injector, workers=workers, progress=events)
    assert [change.workers for change in events.of(rt.WorkersChanged)] == [1, 2]


def test_rank_may_wait_for_another(trainer, tmp_path):
    waits = helpers.At(1, lambda _: helpers.wait_until((tmp_path / "there").exists), rank=0)
    comes = helpers.At(1, lambda _: time.sleep(0.01) or (tmp_path / "there").touch(), rank=1)
    result = trainer(workers=2, callbacks=[waits, comes]).fit(helpers.learner(), helpers.loader())
    assert result.status == "completed"


def test_features_that_need_real_processes_are_refused(trainer):
    resize = helpers.At(1, lambda _: os.kill(os.getpid(), signal.SIGWINCH))
    with pytest.raises(SimulationError, match="SIGWINCH needs real processes"):
        trainer(workers=2, callbacks=[resize]).fit(helpers.learner(), helpers.loader())
    with pytest.raises(SimulationError, match="default group needs real processes"):
        trainer(workers=2).fit(helpers.learner(lockstep=True), helpers.loader(16))
