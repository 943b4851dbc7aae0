"""Inject seeded faults into real runs, and compare each run with one that had no faults.

The runs use the default all-reduce on a fixed number of workers, or the deterministic one on an
elastic range; under "ddp", "zero1" and "fsdp"; with EMA, BatchNorm, metrics and a stateful
callback. A fault is injected at a random time or at a named point in the code.

Every run must end with the weights, history, steps and kept checkpoints of the fault-free reference
run, as one FINISHED run on a real MLflow server that has each point once. No driver may leave a
process behind. Only the train metrics that a history row lists as "partial" may differ, and only
under "ddp". No worker's memory may keep growing with the recoveries that it survives: that is its
device's memory on a GPU, and the bytes of its live tensors on a CPU.

The first faults are one of each kind. The seed fixes their order and which process each hits, but
not the exact instant of a randomly timed fault. After a failure the logs are kept.

`--ray-data` trains on a pipeline of `read_parquet`, `map_batches`, `filter` and an unseeded
shuffle, validates on `RayData` too, and also kills the data coordinators of both.

`--gpus` trains four workers on GPUs, in one configuration with SyncBatchNorm. Under
`tests/fakecuda/run 4`, kernels and links also hang, devices break, and NCCL reports errors.

    python benchmarks/chaos.py --faults 30 --seed 1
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
from faults import comparison, memory, supervisor
from faults.injectors import (
    DEVICE_FAULTS,
    FREQUENT_FAULTS,
    INJECTORS,
    MLFLOW_OUTAGE,
    RAY_DATA_FAULTS,
)

# Each entry is (workers, strategy, deterministic). Only a deterministic run can have an elastic
# range, since the others are bitwise reproducible only for a fixed number of workers.
CPU_CONFIGS = [
    (2, "ddp", False),
    (2, "fsdp", False),
    (2, "zero1", False),
    ((1, 3), "ddp", True),
    ((1, 2), "zero1", True),
    (3, "fsdp", False),
]
# On GPUs a fourth element says whether the model uses SyncBatchNorm.
GPU_CONFIGS = [
    (4, "ddp", False, False),
    (4, "ddp", False, True),
    ((1, 4), "ddp", True, False),
    (4, "zero1", False, False),
    (4, "fsdp", False, False),
]
RAY_DATA_CONFIGS = [((1, 3), "ddp", True), (2, "zero1", False), (2, "fsdp", False)]
STEPS_PER_FAULT = 45
FAULT_FREE_STEPS = 500  # The last steps get no fault, so that the run outlasts its recovery.


def schedule_faults(count, kinds, rng):
    """Return a queue of `count` (kind, seed) pairs, which starts with one fault of each kind."""
    faults, candidates = [], list(kinds)
    while len(faults) < count:
        faults += rng.sample(candidates, len(candidates))
        candidates = [*kinds, *(kind for kind in FREQUENT_FAULTS if kind in kinds)]
    return deque((kind, rng.random()) for kind in faults[:count])


def advance_to_random_step(run, rng):
    """Let the run reach full speed, so that the next fault can land anywhere in a step."""
    if rng.random() < 0.75:  # The other faults may hit an elastic run that lacks workers.
        run.wait_until(
            lambda: run.throttle.progress.workers == run.max_workers, "all workers were back"
        )
    step = run.throttle.progress.step + rng.randint(2, 30)
    run.throttle.allow(step + 25)
    run.wait_until(lambda: run.throttle.progress.step >= step, f"step {step}", period=0.002)
    time.sleep(rng.uniform(0, 0.01))


def inject_faults(run, faults, max_faults):
    """Inject queued faults while the run has steps left, and return the kinds that hit."""
    hits = []
    run.wait_for_step()
    while (
        faults
        and len(hits) < max_faults
        and run.throttle.progress.step < run.steps - FAULT_FREE_STEPS
    ):
        kind, seed = faults[0]
        rng = random.Random(seed)
        advance_to_random_step(run, rng)
        before, start = run.throttle.progress, time.monotonic()
        print(f"{time.strftime('%X')} step {before.step}, {before.workers} workers: {kind}", end="")
        sys.stdout.flush()
        try:
            victim = INJECTORS[kind](run, rng)
        except psutil.NoSuchProcess:
            print(" (missed)")
            continue
        run.wait_for_step()
        print(f" ({victim}), training {time.monotonic() - start:.1f} s later", flush=True)
        hits.append(faults.popleft()[0])
        if kind != MLFLOW_OUTAGE:
            run.server.start()
    return hits


def run_campaign(scratch, options):
    """Run trainings until all faults are injected, and compare each with its reference.

    Returns the number of hits of each kind, the number of runs, and the number of workers whose
    memory could be checked for growth.
    """
    excluded = {
        *(() if options.gpus else DEVICE_FAULTS),
        *(() if options.ray_data else RAY_DATA_FAULTS),
    }
    kinds = [kind for kind in INJECTORS if kind not in excluded]
    faults = schedule_faults(
        options.faults, report.chosen(kinds, options.only), random.Random(options.seed)
    )
    cpu_configs = RAY_DATA_CONFIGS if options.ray_data else CPU_CONFIGS
    configs = GPU_CONFIGS if options.gpus else [(*config, False) for config in cpu_configs]
    configs = [config for config in configs if options.strategy in (None, config[1])]
    per_run = options.per_run or min(25, math.ceil(options.faults / 2))
    steps = per_run * STEPS_PER_FAULT + FAULT_FREE_STEPS
    server = supervisor.MLflowServer(scratch)
    server.start()

    def launch(name, workers, strategy, deterministic, sync_batch_norm):
        """Start a training with the given configuration."""
        settings = {"workers": workers, "strategy": strategy, "deterministic": deterministic}
        settings |= {
            "device": "cuda" if options.gpus else "cpu",
            "sync_batch_norm": sync_batch_norm,
        }
        settings |= {"ray_data": options.ray_data}
        print(f"{time.strftime('%X')} {name}: {settings}, {steps} steps")
        stall = options.stall_seconds or (30 if options.ray_data else 5)
        run = supervisor.SupervisedRun(
            scratch, server, name, steps=steps, stall_seconds=stall, **settings
        )
        run.launch()
        return run

    @functools.cache
    def reference_results(workers, strategy, deterministic, sync_batch_norm):
        """Train the configuration once without faults, and return its results."""
        name = f"reference-{workers}-{strategy}{'-synced' * sync_batch_norm}"
        run = launch(name, workers, strategy, deterministic, sync_batch_norm)
        run.finish()
        return comparison.read_results(run)

    hits, survivors = Counter(), 0
    for number, (workers, strategy, deterministic, sync_batch_norm) in enumerate(cycle(configs), 1):
        reference_strategy = (
            strategy if strategy == "fsdp" else "ddp"
        )  # FSDP reduces in another order.
        # The reference of a deterministic run trains in the driver, unless its data needs Ray.
        reference_workers = int(options.ray_data)
        expected = reference_results(
            reference_workers if deterministic else workers,
            reference_strategy,
            deterministic,
            sync_batch_norm,
        )
        run = launch(f"run-{number}", workers, strategy, deterministic, sync_batch_norm)
        hits.update(inject_faults(run, faults, per_run))
        run.finish()
        comparison.compare(comparison.read_results(run), expected, allow_partial=strategy == "ddp")
        survivors += memory.check_growth(run)
        if not faults:
            return hits, number, survivors


def main():
    """Run the campaign, kill any processes that it left, and print the hits of each fault."""
    parser = report.parser(__doc__, only=INJECTORS)
    parser.add_argument("--faults", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--gpus", action="store_true", help="train on four GPUs")
    parser.add_argument("--ray-data", action="store_true", help="train on RayData")
    parser.add_argument(
        "--strategy", choices=["ddp", "zero1", "fsdp"], help="run only this strategy"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--per-run", type=int, help="faults in one run; default: up to 25")
    parser.add_argument("--stall-seconds", type=float, help="default: 5, or 30 with --ray-data")
    options = parser.parse_args()
    if min(options.faults, 1 if options.per_run is None else options.per_run) < 1:
        parser.error("--faults and --per-run must be at least 1")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Let the cleanup below run.
    supervisor.adopt_orphans()
    scratch, start = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    try:
        hits, runs, survivors = run_campaign(scratch, options)
    except BaseException as error:
        print(f"\nFAILED with seed {options.seed}. The logs are in {scratch}", flush=True)
        if isinstance(error, supervisor.CheckFailedError):
            sys.exit(str(error))
        raise
    finally:
        for child in psutil.Process().children():
            harness.signal_tree(child.pid, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)
    report.table(["fault", "hits"], [[kind, hits[kind]] for kind in INJECTORS if hits[kind]])
    print(
        f"\n{hits.total()} faults in {runs} runs and {time.monotonic() - start:.0f} s: "
        "every run equals its fault-free reference, and no process was left. "
        f"Memory did not grow in the {survivors} workers that kept a rank in three recoveries."
    )


if __name__ == "__main__":
    main()
