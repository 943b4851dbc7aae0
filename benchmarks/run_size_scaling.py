"""How costs grow when a run gets ten times the size. The last column should stay near 1.

tensors: a run of three steps and one save under "zero1" on two workers, for each tensor.
rows: a step with its validation and early stopping, by the history's rows. None is a new best.
bests: the same, but each step is saved as a new best. A checkpoint holds the whole history.
checkpoints: a step with its save, by the checkpoints that are kept.
scheduler: resuming a run with a cosine schedule, by the steps that it has taken. That position is
written into a short run's state, since training up to it would take minutes.
"""

import tempfile
import time
from statistics import median

import harness
import report

SIZES = {"tensors": 10_000, "rows": 4_000, "bests": 4_000, "checkpoints": 500, "scheduler": 10**6}


def fit(storage, learner=None, valid=False, **settings):
    import torch
    from torch.utils.data import DataLoader

    import raytrainer as rt

    parts = {
        "model": lambda: torch.nn.Linear(4, 2),
        "step": lambda model, batch: sum(p.sum() for p in model.parameters()),
        "optimizer": lambda model: torch.optim.AdamW(model.parameters()),
    }
    quiet = {"workers": 0, "loggers": [], "progress": "none", "storage_path": storage}
    began = time.perf_counter()
    result = rt.Trainer(**quiet | settings).fit(
        rt.Learner(**parts | (learner or {})),
        DataLoader(range(10**7), 2),
        DataLoader(range(2), 2) if valid else None,
    )
    return result, time.perf_counter() - began


def tensors(storage, sizes):
    import torch

    import raytrainer as rt

    def seconds(count):
        model = {"model": lambda: torch.nn.ParameterList(torch.ones(4) for _ in range(count))}
        return fit(storage, model, workers=2, strategy="zero1", max_steps=3)[1] / count

    with rt.keep_workers():
        return [seconds(count) for count in (10, *sizes)][1:]


def step_times(result, sizes):
    import raytrainer as rt

    times, span = rt.open_run(result.path).steps()["time"].to_pylist(), sizes[0] * 4 // 5
    return [(times[size - 1] - times[size - 1 - span]) / span for size in sizes]


def rows(storage, sizes):
    from torch.optim import AdamW

    return bests(storage, sizes, {"optimizer": lambda model: AdamW(model.parameters(), lr=0)})


def bests(storage, sizes, learner=None):
    import raytrainer as rt

    stopping = rt.EarlyStopping(patience=sizes[1])
    settings = {"validate_every": rt.Every(steps=1), "early_stopping": stopping}
    return step_times(fit(storage, learner, valid=True, max_steps=sizes[1], **settings)[0], sizes)


def checkpoints(storage, sizes):
    import raytrainer as rt

    every_one = rt.Checkpoints(every=rt.Every(steps=1), keep=[list])
    return step_times(fit(storage, max_steps=sizes[1], checkpoints=every_one)[0], sizes)


def scheduler(storage, sizes):
    from torch.optim.lr_scheduler import CosineAnnealingLR

    import raytrainer as rt

    def seconds(steps):
        class Stopping(rt.Callback):
            def on_step_end(self, context):
                context.stop()

        settings = {"name": f"at-{steps}", "max_steps": 2 * sizes[1], "callbacks": [Stopping()]}
        learner = {"scheduler": CosineAnnealingLR}
        pretend(fit(storage, learner, **settings)[0].checkpoint_path, steps)
        fit(storage, learner, **settings)  # This one has to replay the schedule.
        return fit(storage, learner, **settings)[1]

    return [seconds(steps) for steps in sizes]


def pretend(folder, steps):
    """Make a checkpoint say that its schedule has taken that many steps."""
    import hashlib
    import json
    from pathlib import Path

    state, manifest = Path(folder, "state.json"), Path(folder, "manifest.json")
    data = state.read_bytes().replace(b'["updates", 1]', b'["updates", %d]' % steps)
    state.write_bytes(data)
    about = json.loads(manifest.read_text())
    del about["sha256"]
    about["files"]["state.json"] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    seal = hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()
    manifest.write_text(json.dumps(about | {"sha256": seal}))


def measure(name):
    with tempfile.TemporaryDirectory() as storage:
        fit(storage, max_steps=1)  # The costs of a first use.
        small, large = globals()[name](storage, (SIZES[name] // 10, SIZES[name]))
    harness.record(small=small * 1e3, large=large * 1e3)


def main():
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
