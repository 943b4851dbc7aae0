"""The simulator objects to what it is there to find."""

import gpus
import helpers
import pytest
import torch

pytestmark = gpus.simulated
if gpus.SIMULATED:
    import fakecuda


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_a_kernel_refuses_tensors_of_two_devices(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


def test_it_counts_the_waits_and_nothing_else():
    before, tensor = fakecuda.waits.total(), torch.ones(3, device="cuda")
    torch.ones(3).pin_memory().to("cuda", non_blocking=True).add(tensor)
    assert fakecuda.waits.total() == before
    for wait in (tensor.cpu, tensor.tolist, tensor.nonzero, tensor.sum().item, torch.ones(1).cuda):
        before = fakecuda.waits.total()
        wait()
        assert fakecuda.waits.total() == before + 1


def test_it_counts_memory():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kept = torch.ones(100, device="cuda") * 2
    assert torch.cuda.memory_allocated() - before == kept.nbytes
    assert torch.cuda.max_memory_allocated() - before == 2 * kept.nbytes


def test_a_stream_may_use_anothers_tensor_only_after_waiting_and_saying_so():
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()

    def use(waits, says):
        with torch.cuda.stream(side):
            tensor = torch.ones(3, device="cuda")
        if waits:
            main.wait_stream(side)
        if says:
            tensor.record_stream(main)
        tensor.sum()
        del tensor
        with torch.cuda.stream(side):
            torch.ones(3, device="cuda")

    use(waits=True, says=True)
    with pytest.raises(fakecuda.StreamRaceError, match="reads what is being written"):
        use(waits=False, says=True)
    with pytest.raises(fakecuda.StreamRaceError, match="lacks record_stream"):
        use(waits=True, says=False)


RING = """
    import os, sys, threading, torch, torch.distributed as dist

    rank = int(sys.argv[1])
    torch.cuda.set_device(rank)
    store = dist.FileStore("store", 3)
    nccl = dist.ProcessGroupNCCL(store, rank, 3)
    for lost in (False, True):
        if lost and rank == 0:
            os._exit(0)
        if lost and rank == 1:
            threading.Timer(0.2, nccl.abort).start()
        tensor = torch.ones(4, device="cuda")
        nccl.allreduce([tensor]).wait()
        print(tensor.tolist() == [3] * 4, flush=True)
    os._exit(0)
"""


def test_an_abort_leaves_garbage_without_a_word_also_on_a_neighbour(tmp_path):
    for rank in range(3):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "store").symlink_to(tmp_path / "store")
    ranks = [helpers.python(RING, rank, cwd=tmp_path / str(rank)) for rank in range(3)]
    said = [process.communicate()[0].split() for process in ranks]
    assert said == [["True"], ["True", "False"], ["True", "False"]]
