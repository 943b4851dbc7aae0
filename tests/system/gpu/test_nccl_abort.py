"""Aborts NCCL while another thread launches collectives. The group has one rank, and no Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import gpus
import pytest
import torch
import torch.distributed as dist

from raytrainer.distributed import default_group
from raytrainer.distributed.nccl import NcclCommunicators
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.distributed.rendezvous import Rendezvous
from raytrainer.distributed.torch_process_group import TorchProcessGroup
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.utils.device import accelerator_for

pytestmark = gpus.simulated_only
if gpus.SIMULATED:
    import fakecuda


@pytest.fixture
def crashes(monkeypatch):
    """Collect the reasons for which the process would have ended."""
    monkeypatch.setattr(fakecuda.watchdog, "crash", (reasons := []).append)
    for hooks in ("inside_collective", "before_abort"):
        monkeypatch.setattr(fakecuda.nccl, hooks, [])
    return reasons


@pytest.fixture
def group(crashes):
    store, device = dist.HashStore(), torch.device("cuda", 0)
    rendezvous = Rendezvous(
        rank=0, size=1, store=lambda: store, address="127.0.0.1", timeout=timedelta(days=1)
    )
    group = TorchProcessGroup(rendezvous, device, ActivityTimer(), shared_memory=False)
    # `connect` needs a second rank for the hosts' exchanges, which these tests do not use.
    group._nccl = nccl = NcclCommunicators(rendezvous, accelerator_for(device), group.abort)
    nccl.connect(nccl.backend)
    group.become_default(device)
    yield group
    group.close()
    default_group.end()


@pytest.fixture(params=["our group", "default group"])
def launch(request, group):
    """Return a function that launches an all-reduce, and does not wait for it."""
    world = dist.group.WORLD
    if request.param == "our group":
        return lambda: group.start_all_reduce(torch.ones(4, device="cuda"))
    return lambda: dist.all_reduce(torch.ones(4, device="cuda"), group=world, async_op=True)


def test_abort_waits_for_a_thread_that_is_inside_nccl(group, launch, crashes):
    aborts = threading.Semaphore(0)

    def abort_meanwhile():
        group.abort()
        for _ in range(2):  # Only the other communicator's abort may come.
            aborts.acquire(timeout=0.2)

    fakecuda.nccl.before_abort.append(lambda _: aborts.release())
    fakecuda.nccl.inside_collective.append(abort_meanwhile)
    launch()
    with pytest.raises((GroupBrokenError, RuntimeError, ValueError)):
        launch()
    group.close()
    assert not crashes


def test_launches_behind_a_dead_peer_do_not_block_inside_nccl(group, launch, crashes):
    launched = threading.Semaphore(0)

    def launch_many():
        for _ in range(1000):
            launch()
            launched.release()

    fakecuda.cut_link()
    with ThreadPoolExecutor(1) as pool:
        launching = pool.submit(launch_many)
        launched.acquire()
        while launched.acquire(timeout=0.2):
            pass
        group.close()
        assert isinstance(launching.exception(), GroupBrokenError | dist.DistBackendError)
    assert not crashes


def test_complex_tensors_are_gathered(group):
    flat = torch.tensor([1 + 2j, 3 - 4j], device="cuda")
    group.start_all_gather(flat)()
    assert flat.tolist() == [1 + 2j, 3 - 4j]
