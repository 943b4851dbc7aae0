"""Measure a training step on a slow network, against hand-written DDP.

The model is the transformer with weight-decay groups. The bandwidth is limited until an all-reduce
takes as long as a backward pass. The script slows down the loopback device of its own network
namespace, so it needs root, `ip` and `tc`. The timing method is that of `steps.py`.

    python benchmarks/slow_network.py --blocks 6
"""

import ctypes
import subprocess
import time
from statistics import median

import harness
import report
import steps

_CLONE_NEWNET = 0x40000000


def time_backward_and_all_reduce():
    """Record the times of backward passes and of gradient all-reduces, on each worker."""
    import torch
    import torch.distributed as dist
    from models import loss_of
    from workloads import Run

    dist.init_process_group("gloo")
    run = Run("ddp", "transformer", 20)
    model = run.model()
    flat = torch.zeros(sum(parameter.numel() for parameter in model.parameters()))
    for batch in run.loader(dist.get_rank(), dist.get_world_size()):
        loss = loss_of(model, batch)
        start = time.perf_counter()
        loss.backward()
        backward = time.perf_counter() - start
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(flat)
        harness.record(backward=backward, all_reduce=time.perf_counter() - start, bytes=flat.nbytes)
    dist.destroy_process_group()


def measure_medians():
    """Launch two workers, and return their median backward time, all-reduce time and bytes."""
    rows = harness.launch("slow_network:time_backward_and_all_reduce", torchrun=True).records
    return {name: median(row[name] for row in rows) for name in rows[0]}


def main():
    """Limit the bandwidth in a new network namespace, and time raytrainer against DDP there."""
    parser = report.parser(__doc__, repeats=1)
    steps.add_options(parser)
    options = parser.parse_args()
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        parser.error("a network namespace needs root")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    unlimited = measure_medians()
    rate = (
        harness.WORKERS * unlimited["bytes"] * 8 / unlimited["backward"]
    )  # Both directions share a queue.
    shaping = ["tbf", "rate", f"{rate:.0f}bit", "burst", "70kb", "limit", "16mb"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *shaping], check=True)
    limited = measure_medians()
    ours, ddp = steps.measure(("raytrainer-tcp", "ddp"), "transformer", options, decay_groups=True)
    times = [
        limited["backward"] * 1e3,
        limited["all_reduce"] * 1e3,
        median(ours.ms),
        median(ddp.ms),
    ]
    report.table(
        [
            "Mbit/s",
            "backward, ms",
            "all-reduce, ms",
            "raytrainer, ms",
            "DDP, ms",
            "speed over DDP's",
        ],
        [[f"{rate / 1e6:.0f}", *(f"{ms:.1f}" for ms in times), report.paired(ddp.ms, ours.ms)]],
    )


if __name__ == "__main__":
    main()
