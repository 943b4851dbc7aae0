"""The transformer with decay groups, on a link where a sum takes as long as a backward pass.

It slows down the loopback device of a network namespace of its own, so it needs root, `ip` and
`tc`. The method is that of `steps.py`.
"""

import ctypes
import subprocess
import time
from statistics import median

import harness
import report
import steps

_CLONE_NEWNET = 0x40000000


def time_parts():
    """On each of two workers: a backward pass, and the sum of its gradients."""
    import torch
    import torch.distributed as dist
    from models import loss_of
    from workloads import Run

    dist.init_process_group("gloo")
    run = Run("ddp", "transformer", 20)
    model = run.model()
    flat = torch.zeros(sum(each.numel() for each in model.parameters()))
    for batch in run.loader(dist.get_rank(), dist.get_world_size()):
        loss = loss_of(model, batch)
        began = time.perf_counter()
        loss.backward()
        backward = time.perf_counter() - began
        dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(flat)
        harness.record(backward=backward, sum=time.perf_counter() - began, bytes=flat.nbytes)
    dist.destroy_process_group()


def parts():
    rows = harness.launch("slow_network:time_parts", torchrun=True).records
    return {name: median(row[name] for row in rows) for name in rows[0]}


def main():
    parser = report.parser(__doc__, repeats=1)
    steps.add_options(parser)
    options = parser.parse_args()
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        parser.error("a network namespace needs root")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    free = parts()
    rate = harness.WORKERS * free["bytes"] * 8 / free["backward"]  # Both ways share the one queue.
    shaping = ["tbf", "rate", f"{rate:.0f}bit", "burst", "70kb", "limit", "16mb"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *shaping], check=True)
    slow = parts()
    ours, ddp = steps.measure(("raytrainer-tcp", "ddp"), "transformer", options, decay_groups=True)
    times = [slow["backward"] * 1e3, slow["sum"] * 1e3, median(ours.ms), median(ddp.ms)]
    report.table(
        ["Mbit/s", "backward, ms", "sum, ms", "raytrainer, ms", "DDP, ms", "speed over DDP's"],
        [[f"{rate / 1e6:.0f}", *(f"{ms:.1f}" for ms in times), report.paired(ddp.ms, ours.ms)]],
    )


if __name__ == "__main__":
    main()
