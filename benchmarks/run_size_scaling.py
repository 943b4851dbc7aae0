"""Measure how costs grow with the size of a run, against a run of a tenth of the size.

The last column, the growth, should stay near 1. The cases are:

- tensors: the time per tensor of a run with three steps and one save, under "zero1" on two workers.
- rows: a step with its validation and early stopping, by the number of history rows. No step is a
  new best.
- bests: the same, but each step is saved as a new best. A checkpoint holds the whole history.
- checkpoints: a step with its save, by the number of kept checkpoints.
- scheduler: resuming a run with a cosine schedule, by the number of steps taken. That number is
  written into a short run's checkpoint, since training up to it would take minutes.

    python benchmarks/run_size_scaling.py --only rows checkpoints
"""

import tempfile
import time
from statistics import median

import harness
import report

SIZES = {"tensors": 10_000, "rows": 4_000, "bests": 4_000, "checkpoints": 500, "scheduler": 10**6}


def fit(storage, learner=None, valid=False, **settings):
    """Train a tiny model, and return the result and the seconds. `learner` overrides its fields."""
    import torch
    from torch.utils.data import DataLoader

    import raytrainer as rt

    defaults = {
        "model": lambda: torch.nn.Linear(4, 2),
        "step": lambda model, batch: sum(p.sum() for p in model.parameters()),
        "optimizer": lambda model: torch.optim.AdamW(model.parameters()),
    }
    quiet = {"workers": 0, "loggers": [], "progress": "none", "storage_path": storage}
    start = time.perf_counter()
    result = rt.Trainer(**quiet | settings).fit(
        rt.Learner(**defaults | (learner or {})),
        DataLoader(range(10**7), 2),
        DataLoader(range(2), 2) if valid else None,
    )
    return result, time.perf_counter() - start


def time_tensors(storage, sizes):
    """Return the seconds per tensor of a short "zero1" run, for each number of tensors."""
    import torch

    import raytrainer as rt

    def seconds(count):
        model = {"model": lambda: torch.nn.ParameterList(torch.ones(4) for _ in range(count))}
        return fit(storage, model, workers=2, strategy="zero1", max_steps=3)[1] / count

    with rt.keep_workers():
        return [seconds(count) for count in (10, *sizes)][1:]


def step_times(result, sizes):
    """Return the mean seconds per step over the steps just before each of `sizes`."""
    import raytrainer as rt

    times, span = rt.open_run(result.path).steps()["time"].to_pylist(), sizes[0] * 4 // 5
    return [(times[size - 1] - times[size - 1 - span]) / span for size in sizes]


def time_rows(storage, sizes):
    """Return the seconds per validated step at each history length, with no new best."""
    from torch.optim import AdamW

    return time_bests(storage, sizes, {"optimizer": lambda model: AdamW(model.parameters(), lr=0)})


def time_bests(storage, sizes, learner=None):
    """Return the seconds per validated step at each history length, saving each new best."""
    import raytrainer as rt

    stopping = rt.EarlyStopping(patience=sizes[1])
    settings = {"validate_every": rt.Every(steps=1), "early_stopping": stopping}
    return step_times(fit(storage, learner, valid=True, max_steps=sizes[1], **settings)[0], sizes)


def time_checkpoints(storage, sizes):
    """Return the seconds per saved step, at each number of kept checkpoints."""
    import raytrainer as rt

    keep_all = rt.Checkpoints(every=rt.Every(steps=1), keep=[list])
    return step_times(fit(storage, max_steps=sizes[1], checkpoints=keep_all)[0], sizes)


def time_scheduler(storage, sizes):
    """Return the seconds to resume a cosine schedule, after each number of steps."""
    from torch.optim.lr_scheduler import CosineAnnealingLR

    import raytrainer as rt

    def seconds(steps):
        class StopAfterOneStep(rt.Callback):
            def on_step_end(self, context):
                context.stop()

        settings = {
            "name": f"at-{steps}",
            "max_steps": 2 * sizes[1],
            "callbacks": [StopAfterOneStep()],
        }
        learner = {"scheduler": CosineAnnealingLR}
        set_update_count(fit(storage, learner, **settings)[0].checkpoint_path, steps)
        fit(storage, learner, **settings)  # The first resume has to replay the schedule.
        return fit(storage, learner, **settings)[1]

    return [seconds(steps) for steps in sizes]


def set_update_count(folder, steps):
    """Edit a checkpoint to say that it has taken `steps` updates, and fix its checksums."""
    import hashlib
    import json
    from pathlib import Path

    state, manifest = Path(folder, "state.json"), Path(folder, "manifest.json")
    data = state.read_bytes().replace(b'["updates", 1]', b'["updates", %d]' % steps)
    state.write_bytes(data)
    contents = json.loads(manifest.read_text())
    del contents["sha256"]
    contents["files"]["state.json"] = {
        "size": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
    }
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
    manifest.write_text(json.dumps(contents | {"sha256": digest}))


CASES = {
    "tensors": time_tensors,
    "rows": time_rows,
    "bests": time_bests,
    "checkpoints": time_checkpoints,
    "scheduler": time_scheduler,
}


def measure(name):
    """Record the milliseconds of the case `name`, at a tenth of its size and at its size."""
    with tempfile.TemporaryDirectory() as storage:
        fit(storage, max_steps=1)  # Pay the one-time costs before timing.
        small, large = CASES[name](storage, (SIZES[name] // 10, SIZES[name]))
    harness.record(small=small * 1e3, large=large * 1e3)


def main():
    """Launch each chosen case, and print its cost at both sizes."""
    options = report.parser(__doc__, only=SIZES, repeats=3).parse_args()
    table = []
    for name in report.chosen(SIZES, options.only):
        runs = [
            harness.launch("run_size_scaling:measure", name=name).records[0]
            for _ in range(options.repeats)
        ]
        small, large = ([run[size] for run in runs] for size in ("small", "large"))
        growth = median(run["large"] / run["small"] for run in runs)
        table.append(
            [f"{SIZES[name]:,} {name}", *map(report.spread, (small, large)), f"{growth:.1f}x"]
        )
    report.table(["size", "ms at a tenth of it", "ms at it", "growth"], table)


if __name__ == "__main__":
    main()
