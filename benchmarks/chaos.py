"""Injects seeded faults into runs, and checks that they change nothing.

The runs sum in the default way on a fixed count of workers, or deterministically on a range of
them; under "ddp", "zero1" and "fsdp"; with EMA, BatchNorm, metrics and a callback that has state.
A fault strikes at a random time or at a named point. Every run must end with the weights,
history, steps and kept checkpoints of an unbroken run, as one FINISHED run of a real MLflow
server that has each point once, and no driver may leave a process behind. Only train metrics
that a row lists as "partial" may differ, and only under "ddp".
The first faults are one of each kind. The seed fixes their order and their victims' places; the
instant that a random one hits is up to the machine. After a failure the logs are kept.

`--ray-data` trains on a pipeline of `read_parquet`, `map_batches`, `filter` and an unseeded
shuffle, validates on `RayData` too, and also kills the coordinators of the two.

`--gpus` has four workers train on GPUs, in one shape with SyncBatchNorm. Under
`tests/fakecuda/run 4`, kernels and links hang too, and devices break.
"""

import functools
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from itertools import cycle
from pathlib import Path

import harness
import psutil
import report
from faults import comparison, supervisor
from faults.injectors import FREQUENT, KINDS, OF_DEVICES, OF_RAY_DATA, OUTAGE

# Workers, strategy and `deterministic`. Without that, only one count of workers gives equal bits.
SHAPES = [
    (2, "ddp", False),
    (2, "fsdp", False),
    (2, "zero1", False),
    ((1, 3), "ddp", True),
    ((1, 2), "zero1", True),
    (3, "fsdp", False),
]
# On GPUs there is a fourth: whether the batch norm is synchronised.
GPU_SHAPES = [
    (4, "ddp", False, False),
    (4, "ddp", False, True),
    ((1, 4), "ddp", True, False),
    (4, "zero1", False, False),
    (4, "fsdp", False, False),
]
RAY_DATA_SHAPES = [((1, 3), "ddp", True), (2, "zero1", False), (2, "fsdp", False)]
STEPS_A_FAULT = 45
SPARE_STEPS = 500  # No fault comes later, so that the run outlasts its recovery.


def deal(count, kinds, luck):
    faults, deck = [], list(kinds)
    while len(faults) < count:
        faults += luck.sample(deck, len(deck))
        deck = [*kinds, *(kind for kind in FREQUENT if kind in kinds)]
    return deque((kind, luck.random()) for kind in faults[:count])


def approach(run, luck):
    """Let the run get to full speed, so that the fault can land anywhere in it."""
    if luck.random() < 0.75:  # The others strike an elastic run that is still short of workers.
        run.wait_until(lambda: run.pace.progress.workers == run.most, "all workers were back")
    step = run.pace.progress.step + luck.randint(2, 30)
    run.pace.allow(step + 25)
    run.wait_until(lambda: run.pace.progress.step >= step, f"step {step}", period=0.002)
    time.sleep(luck.uniform(0, 0.01))


def torment(run, faults, most):
    """Take faults while the run has steps to spare. Returns those that hit."""
    hits = []
    run.await_step()
    while faults and len(hits) < most and run.pace.progress.step < run.steps - SPARE_STEPS:
        kind, seed = faults[0]
        luck = random.Random(seed)
        approach(run, luck)
        before, began = run.pace.progress, time.monotonic()
        print(f"{time.strftime('%X')} step {before.step}, {before.workers} workers: {kind}", end="")
        sys.stdout.flush()
        try:
            victim = KINDS[kind](run, luck)
        except psutil.NoSuchProcess:
            print(" (missed)")
            continue
        run.await_step()
        print(f" ({victim}), training {time.monotonic() - began:.1f} s later", flush=True)
        hits.append(faults.popleft()[0])
        if kind != OUTAGE:
            run.server.start()
    return hits


def campaign(scratch, options):
    """Returns how often each kind hit, and the number of runs."""
    absent = {*(() if options.gpus else OF_DEVICES), *(() if options.ray_data else OF_RAY_DATA)}
    kinds = [kind for kind in KINDS if kind not in absent]
    faults = deal(options.faults, report.chosen(kinds, options.only), random.Random(options.seed))
    on_cpus = RAY_DATA_SHAPES if options.ray_data else SHAPES
    shapes = GPU_SHAPES if options.gpus else [(*shape, False) for shape in on_cpus]
    shapes = [shape for shape in shapes if options.strategy in (None, shape[1])]
    per_run = options.per_run or min(25, math.ceil(options.faults / 2))
    steps = per_run * STEPS_A_FAULT + SPARE_STEPS
    server = supervisor.Server(scratch)
    server.start()

    def launch(name, workers, strategy, deterministic, synced):
        settings = {"workers": workers, "strategy": strategy, "deterministic": deterministic}
        settings |= {"device": "cuda" if options.gpus else "cpu", "synced": synced}
        settings |= {"ray_data": options.ray_data}
        print(f"{time.strftime('%X')} {name}: {settings}, {steps} steps")
        stall = options.stall_seconds or (30 if options.ray_data else 5)
        run = supervisor.Run(scratch, server, name, steps=steps, stall_seconds=stall, **settings)
        run.launch()
        return run

    @functools.cache
    def unbroken(workers, strategy, deterministic, synced):
        name = f"unbroken-{workers}-{strategy}{'-synced' * synced}"
        run = launch(name, workers, strategy, deterministic, synced)
        run.finish()
        return comparison.read(run)

    hits = Counter()
    for number, (workers, strategy, deterministic, synced) in enumerate(cycle(shapes), 1):
        alike = strategy if strategy == "fsdp" else "ddp"  # That one sums in another order.
        alone = int(options.ray_data)  # One worker comes with the Ray that its data needs.
        expected = unbroken(alone if deterministic else workers, alike, deterministic, synced)
        run = launch(f"run-{number}", workers, strategy, deterministic, synced)
        hits.update(torment(run, faults, per_run))
        run.finish()
        comparison.compare(comparison.read(run), expected, lossy=strategy == "ddp")
        if not faults:
            return hits, number


def main():
    parser = report.parser(__doc__, only=KINDS)
    parser.add_argument("--faults", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--gpus", action="store_true", help="train on four GPUs")
    parser.add_argument("--ray-data", action="store_true", help="train on RayData")
    parser.add_argument("--strategy", choices=["ddp", "zero1", "fsdp"], help="only runs of this")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--per-run", type=int, help="faults in one run; default: up to 25")
    parser.add_argument("--stall-seconds", type=float, help="default: 5, or 30 with --ray-data")
    options = parser.parse_args()
    if min(options.faults, 1 if options.per_run is None else options.per_run) < 1:
        parser.error("--faults and --per-run must be at least 1")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that we clear up.
    supervisor.adopt_orphans()
    scratch, began = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    try:
        hits, runs = campaign(scratch, options)
    except BaseException as error:
        print(f"\nFAILED with seed {options.seed}. The logs are in {scratch}", flush=True)
        if isinstance(error, supervisor.BrokenPromiseError):
            sys.exit(str(error))
        raise
    finally:
        for child in psutil.Process().children():
            harness.signal_tree(child.pid, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)
    report.table(["fault", "hits"], [[kind, hits[kind]] for kind in KINDS if hits[kind]])
    print(
        f"\n{hits.total()} faults in {runs} runs and {time.monotonic() - began:.0f} s: "
        "every run equals the unbroken one, and no process was left."
    )


if __name__ == "__main__":
    main()
