"""Measure how the cost of coordination grows with the workers, and project it to 1,024.

`collectives` trains a small model with logged values, a metric function and a buffer, on 4, 16 and
64 ranks that are threads on simulated machines. It counts what their hosts send each other in a
quiet step, a validation and a save. Counts do not depend on the machine or its load.

Its projection assumes 8 ranks a machine. An exchange takes `2 * log2(ranks) - 1` hops, of which
`2 * log2(machines) - 1` cross the network, and each hop takes the stated time. Rank 0 also takes
one message from every rank in a gather. The bytes for each rank are extrapolated along a line
through the two largest runs, and take no time. Collectives on tensors, which NCCL runs, and the
writing of files are not part of it.

`hops` times one exchange of a step status between two real processes on this machine, over a Unix
socket and over Gloo on loopback. Compare those times with the ones that the projection assumes.

`actors` loads the coordinator and the metrics actor with simulated workers (`scale_actors.py`).

    python benchmarks/scale.py --only collectives --network-hop-us 100
"""

import contextlib
import functools
import math
import multiprocessing
import sys
import time
from datetime import timedelta
from pathlib import Path

import harness
import report
import scale_actors

PARTS = ("collectives", "hops", "actors")
STRATEGIES = ("ddp", "zero1", "fsdp")
KINDS = ("step", "validation", "save")
PROJECTED_RANKS, RANKS_PER_MACHINE = 1024, 8
EXCHANGES_PER_TIMING = 2000


def count_collectives(strategy, sizes):
    """Record the counts of a step, a validation and a save, for each number of ranks."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
    import pytest
    import thread_backend
    from cases import scale
    from exchange_counts import STEPS

    import raytrainer as rt

    quiet = {"device": "cpu", "threads": 1, "loggers": [], "progress": "none"}
    trainer = functools.partial(rt.Trainer, storage_path=harness.folder() / "runs", **quiet)
    with pytest.MonkeyPatch.context() as patch:
        thread_backend.install(patch)
        for ranks in sizes:
            per_machine = min(ranks // 2, RANKS_PER_MACHINE)
            counts = scale.count_run(trainer, ranks, per_machine, strategy=strategy, callbacks=[])
            for kind in KINDS:
                cost = counts.quiet_step() if kind == "step" else counts.cost(kind, STEPS)
                harness.record(strategy=strategy, kind=kind, ranks=ranks, **cost._asdict())


def tree_hops(members):
    """Return the hops of one exchange among this many ranks or machines."""
    return 2 * math.ceil(math.log2(members)) - 1


def print_counts(rows):
    """Print what was counted."""
    names = "ranks", "exchanges", "hops", "network_hops", "largest_message", "total_bytes"
    report.table(
        ["strategy", "counted in a", *(name.replace("_", " ") for name in names)],
        [
            [row["strategy"], row["kind"], *(f"{row[name]:,}" for name in names)]
            for row in sorted(rows, key=lambda row: KINDS.index(row["kind"]))
        ],
    )


def print_projection(rows, options):
    """Print the projection of the largest runs' counts to `PROJECTED_RANKS`."""
    *_, second, largest = sorted(set(options.ranks))
    per_rank = {
        (row["strategy"], row["kind"], row["ranks"]): row["total_bytes"] / (row["ranks"] - 1)
        for row in rows
    }
    table = []
    hops, network_hops = tree_hops(PROJECTED_RANKS), tree_hops(PROJECTED_RANKS / RANKS_PER_MACHINE)
    exchange_us = (
        network_hops * options.network_hop_us + (hops - network_hops) * options.local_hop_us
    )
    for row in sorted(rows, key=lambda row: KINDS.index(row["kind"])):
        if row["ranks"] == largest:
            in_tree = row["exchanges"] - row["gathers"]
            gather_us = options.network_hop_us + (PROJECTED_RANKS - 1) * options.local_hop_us
            total_ms = (in_tree * exchange_us + row["gathers"] * gather_us) / 1e3
            low, high = (per_rank[row["strategy"], row["kind"], n] for n in (second, largest))
            size = high + (high - low) * (PROJECTED_RANKS - largest) / (largest - second)
            cells = in_tree, in_tree * hops, row["gathers"], f"{size / 1e3:.1f}", f"{total_ms:.1f}"
            table.append([row["strategy"], row["kind"], *cells])
    print(
        f"\nA projection, not a measurement: {PROJECTED_RANKS:,} ranks, {RANKS_PER_MACHINE} a "
        f"machine, {options.network_hop_us:g} us a hop between machines and "
        f"{options.local_hop_us:g} us within one."
    )
    header = ["strategy", "projected for a", "tree exchanges", "hops", "gathers", "kB a rank", "ms"]
    report.table(header, table)


def time_hop(rank, store_path, shared_memory, repeats):
    """On one of two ranks, record the time to exchange and merge a status with a logged number."""
    import torch
    import torch.distributed as dist

    from raytrainer.distributed.rendezvous import Rendezvous
    from raytrainer.distributed.step_status import RankStatus, StepStatus
    from raytrainer.distributed.torch_process_group import TorchProcessGroup
    from raytrainer.metrics.report import MetricReport
    from raytrainer.tracking.timers import ActivityTimer
    from raytrainer.train.step_report import StepReport

    store = dist.FileStore(store_path, 2)
    options = {"address": "127.0.0.1", "timeout": timedelta(minutes=1)}
    rendezvous = Rendezvous(rank=rank, size=2, store=lambda: store, **options)
    logged = StepReport(None, {"mean": (8.0, 32.0)}, MetricReport.of([("mean", 0.25, 32.0)], []))
    status = StepStatus.of_rank(rank, RankStatus(1, 32.0, 8.0, 32, 1 << 60, logged))
    group = TorchProcessGroup(rendezvous, torch.device("cpu"), ActivityTimer(), shared_memory)
    with contextlib.closing(group):
        group.connect()
        for _ in range(repeats):
            start = time.perf_counter()
            for _ in range(EXCHANGES_PER_TIMING):
                group.all_reduce_object(status, StepStatus.merge)
            if rank == 0:
                harness.record(us=(time.perf_counter() - start) / EXCHANGES_PER_TIMING * 1e6)


def time_hops(shared_memory, repeats):
    """Run `time_hop` in two processes."""
    arguments = str(harness.folder() / "store"), shared_memory, repeats
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=time_hop, args=(rank, *arguments)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


def print_hops(repeats):
    """Time one hop over each kind of link, and print the times."""
    rows = []
    for link, shared_memory in ("a Unix socket", True), ("Gloo on loopback", False):
        launched = harness.launch("scale:time_hops", shared_memory=shared_memory, repeats=repeats)
        rows.append([link, report.spread([row["us"] for row in launched.records], 0)])
    report.table(["one hop over", "measured, us"], rows)


def main():
    """Run the chosen parts, and print their results."""
    parser = report.parser(__doc__, only=PARTS + STRATEGIES, repeats=9)
    add, default = parser.add_argument, "default: %(default)s"
    add("--ranks", type=int, nargs="+", default=[4, 16, 64], help=f"to count on; {default}")
    add("--network-hop-us", type=float, default=500, help=f"for the projection; {default}")
    add("--local-hop-us", type=float, default=50, help=f"for the projection; {default}")
    add("--workers", type=int, default=256, help=f"that load the actors; {default}")
    add("--seconds", type=float, default=10, help="duration of each of the actors' load tests")
    options = parser.parse_args()
    if len(set(options.ranks)) < 2 or min(options.ranks) < 4:
        parser.error("--ranks needs two different numbers, of at least 4")
    parts = report.chosen(PARTS, options.only)
    if "collectives" in parts:
        launch = functools.partial(harness.launch, "scale:count_collectives", sizes=options.ranks)
        strategies = report.chosen(STRATEGIES, options.only)
        rows = [row for strategy in strategies for row in launch(strategy=strategy).records]
        print_counts(rows)
        print_projection(rows, options)
    if "hops" in parts:
        print_hops(options.repeats)
    if "actors" in parts:
        load = {name: getattr(options, name) for name in ("workers", "seconds", "repeats")}
        (results,) = harness.launch("scale_actors:simulate", **load).records
        scale_actors.print_results(options.workers, results)


if __name__ == "__main__":
    main()
