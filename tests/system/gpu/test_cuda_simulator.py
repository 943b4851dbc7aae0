"""Checks that the CUDA simulator detects the mistakes that it exists to find."""

import gpus
import helpers
import pytest
import torch
import torch.distributed as dist

pytestmark = gpus.simulated_only
if gpus.SIMULATED:
    import fakecuda


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_kernel_rejects_tensors_on_two_devices(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_only_synchronizing_calls_are_counted():
    before, tensor = fakecuda.waits.total(), torch.ones(3, device="cuda")
    torch.ones(3).pin_memory().to("cuda", non_blocking=True).add(tensor)
    assert fakecuda.waits.total() == before
    for wait in (tensor.cpu, tensor.tolist, tensor.nonzero, tensor.sum().item, torch.ones(1).cuda):
        before = fakecuda.waits.total()
        wait()
        assert fakecuda.waits.total() == before + 1


def test_memory_is_counted():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tensor = torch.ones(100, device="cuda") * 2
    assert torch.cuda.memory_allocated() - before == tensor.nbytes
    assert torch.cuda.max_memory_allocated() - before == 2 * tensor.nbytes


def test_use_on_another_stream_needs_a_wait_and_record_stream():
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()

    def use(synchronizes, records):
        with torch.cuda.stream(side):
            tensor = torch.ones(3, device="cuda")
        if synchronizes:
            main.wait_stream(side)
        if records:
            tensor.record_stream(main)
        tensor.sum()
        del tensor
        with torch.cuda.stream(side):
            torch.ones(3, device="cuda")

    use(synchronizes=True, records=True)
    with pytest.raises(fakecuda.StreamRaceError, match="reads what is being written"):
        use(synchronizes=False, records=True)
    with pytest.raises(fakecuda.StreamRaceError, match="lacks record_stream"):
        use(synchronizes=True, records=False)


RING_SCRIPT = """
    import os, sys, threading, torch, torch.distributed as dist

    rank = int(sys.argv[1])
    torch.cuda.set_device(rank)
    store = dist.FileStore("store", 3)
    nccl = dist.ProcessGroupNCCL(store, rank, 3)
    for is_broken in (False, True):
        if is_broken and rank == 0:
            os._exit(0)
        if is_broken and rank == 1:
            threading.Timer(0.2, nccl.abort).start()
        tensor = torch.ones(4, device="cuda")
        nccl.allreduce([tensor]).wait()
        print(tensor.tolist() == [3] * 4, flush=True)
    os._exit(0)
"""


def test_abort_silently_leaves_garbage_on_the_next_rank_too(tmp_path):
    for rank in range(3):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "store").symlink_to(tmp_path / "store")
    ranks = [helpers.python(RING_SCRIPT, rank, cwd=tmp_path / str(rank)) for rank in range(3)]
    outputs = [process.communicate()[0].split() for process in ranks]
    assert outputs == [["True"], ["True", "False"], ["True", "False"]]


@pytest.fixture
def nccl():
    backend = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
    yield backend
    backend.abort()


def test_outstanding_collectives_run_in_order(nccl):
    first, second, third = (torch.full([4], float(n), device="cuda") for n in range(3))
    nccl._allgather_base(second, first)
    nccl._reduce_scatter_base(third, second).wait()
    assert second.tolist() == third.tolist() == [0] * 4


def test_collective_keeps_its_input_until_the_stream_of_that_has_waited(nccl):
    def gather(waiting_stream):
        output, before = torch.empty(4, device="cuda"), torch.cuda.memory_allocated()
        work = nccl._allgather_base(output, torch.ones(4, device="cuda"))
        assert torch.cuda.memory_allocated() == before + output.nbytes
        with torch.cuda.stream(waiting_stream):
            work.wait()
        assert torch.cuda.memory_allocated() == before
        try:
            torch.ones(4, device="cuda")
        finally:
            torch.cuda.synchronize()

    gather(torch.cuda.current_stream())
    with pytest.raises(fakecuda.StreamRaceError, match="lacks record_stream"):
        gather(torch.cuda.Stream())


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int16])
def test_collective_rejects_a_dtype_that_nccl_lacks(nccl, dtype):
    with pytest.raises(TypeError, match="not supported"):
        nccl.allreduce([torch.ones(4, dtype=dtype, device="cuda")])
