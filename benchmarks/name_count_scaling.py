"""Measure how CPU time grows with the number of names, against the smallest of four sizes.

The last column, the growth of the time per name, should stay near 1. The cases are:

- sets: a run of one step with that many validation sets, each with a metric of its own.
- row: one poll of a logger that has sent a history row of that many values.
- columns: reading the steps of a run that has logged that many names in each of two steps.
- params: rejecting `params` with that many 100 kB texts, beyond the 12 MB that may be recorded.

    python benchmarks/name_count_scaling.py --only sets columns
"""

import json
import sys
import tempfile
import time

import report

SIZES = {
    "sets": (100, 200, 400, 800),
    "row": (2_500, 5_000, 10_000, 20_000),
    "columns": (1_000, 2_000, 4_000, 8_000),
    "params": (130, 260, 520, 1_040),
}


def cpu_seconds(action):
    """Return the CPU seconds that this process spends on `action()`."""
    start = time.process_time()
    action()
    return time.process_time() - start


def fit(storage, valid=None, **settings):
    """Train a tiny model in this process, by default for one step, and return the result."""
    import torch
    from torch.utils.data import DataLoader

    import raytrainer as rt

    learner = rt.Learner(
        model=lambda: torch.nn.Linear(4, 2),
        step=lambda model, batch: sum(p.sum() for p in model.parameters()),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
    )
    quiet = {"workers": 0, "loggers": [], "progress": "none", "checkpoints": None, "max_steps": 1}
    trainer = rt.Trainer(storage_path=storage, **quiet | settings)
    return trainer.fit(learner, DataLoader(range(4), 2), valid)


def time_validation_sets(storage, count):
    """Return the CPU seconds of a one-step run with `count` validation sets."""
    from torch.utils.data import DataLoader

    valid = {f"set{n}": DataLoader(range(2), 2) for n in range(count)}
    metrics = {f"valid/{name}/twice": lambda output: 2 * output.loss for name in valid}
    return cpu_seconds(lambda: fit(storage, valid, metrics=metrics))


def time_logger_poll(storage, count):
    """Return the CPU seconds of a logger's poll, after a history row of `count` values was sent."""
    from raytrainer.loggers.run_reader import ReadCursor, read_unsent_metrics
    from raytrainer.storage import layout
    from raytrainer.storage.files import Files

    run, values = Files.at(storage), {f"valid/value{n}": 0.5 for n in range(count)}
    run.write(layout.HISTORY, json.dumps({"step": 1, "time": 0.0, **values}).encode())
    *_, last = read_unsent_metrics(run, ReadCursor(), 1)
    return min(
        cpu_seconds(lambda: list(read_unsent_metrics(run, last.cursor, 1))) for _ in range(3)
    )


def time_reading_steps(storage, count):
    """Return the CPU seconds to read the steps of a run that logged `count` names."""
    import raytrainer as rt

    class LogManyNames(rt.Callback):
        def on_step_end(self, context):
            for number in range(count):
                context.log(f"value{number}", 0.5)

    return cpu_seconds(
        rt.open_run(fit(storage, max_steps=2, callbacks=[LogManyNames()]).path).steps
    )


def time_rejecting_params(storage, count):
    """Return the CPU seconds to reject `params` that hold `count` texts of 100 kB."""
    import raytrainer as rt

    def fit_and_expect_error():
        try:
            fit(storage, params=oversized)
        except rt.ConfigError:
            return
        sys.exit("The oversized `params` were not rejected")

    oversized = {f"text{n}": "some words " * 9_091 for n in range(count)}
    return cpu_seconds(fit_and_expect_error)


CASES = {
    "sets": time_validation_sets,
    "row": time_logger_poll,
    "columns": time_reading_steps,
    "params": time_rejecting_params,
}


def main():
    """Time each chosen case at four sizes, and print the growth of its time per name."""
    options, table = report.parser(__doc__, only=SIZES).parse_args(), []
    with tempfile.TemporaryDirectory() as storage:
        time_validation_sets(storage, 2)  # Pay the one-time costs before timing.
        time_reading_steps(storage, 2)
    for name in report.chosen(SIZES, options.only):
        sizes, seconds = SIZES[name], []
        for size in sizes:
            with tempfile.TemporaryDirectory() as storage:
                seconds.append(CASES[name](storage, size))
        growth = (seconds[-1] / sizes[-1]) / (seconds[0] / sizes[0])
        times = [f"{duration * 1e3:,.0f}" for duration in seconds]
        table.append([f"{sizes[0]:,} {name}", *times, f"{growth:.1f}x"])
    report.table(["size", "CPU ms", "at 2x", "at 4x", "at 8x", "growth per name"], table)


if __name__ == "__main__":
    main()
