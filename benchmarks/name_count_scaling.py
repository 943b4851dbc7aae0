"""How CPU time grows with the number of names. The last column should stay near 1.

sets: a run of one step that validates so many sets, each with a metric of its own.
row: one poll of a logger that has sent a history row of so many values.
columns: reading the steps of a run that has logged so many names in each of two steps.
params: refusing `params` with so many times 100 kB of text, beyond the 12 MB that may be recorded.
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
    began = time.process_time()
    action()
    return time.process_time() - began


def fit(storage, valid=None, **settings):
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


def sets(storage, count):
    from torch.utils.data import DataLoader

    valid = {f"set{n}": DataLoader(range(2), 2) for n in range(count)}
    metrics = {f"valid/{name}/twice": lambda output: 2 * output.loss for name in valid}
    return cpu_seconds(lambda: fit(storage, valid, metrics=metrics))


def row(storage, count):
    from raytrainer.loggers.run_reader import ReadCursor, unsent
    from raytrainer.storage import layout
    from raytrainer.storage.files import Files

    run, values = Files.at(storage), {f"valid/value{n}": 0.5 for n in range(count)}
    run.write(layout.HISTORY, json.dumps({"step": 1, "time": 0.0, **values}).encode())
    *_, last = unsent(run, ReadCursor(), 1)
    return min(cpu_seconds(lambda: list(unsent(run, last.cursor, 1))) for _ in range(3))


def columns(storage, count):
    import raytrainer as rt

    class Logging(rt.Callback):
        def on_step_end(self, context):
            for number in range(count):
                context.log(f"value{number}", 0.5)

    return cpu_seconds(rt.open_run(fit(storage, max_steps=2, callbacks=[Logging()]).path).steps)


def params(storage, count):
    import raytrainer as rt

    def refuse():
        try:
            fit(storage, params=given)
        except rt.ConfigError:
            return
        sys.exit("It was not refused")

    given = {f"text{n}": "some words " * 9_091 for n in range(count)}
    return cpu_seconds(refuse)


def main():
    options, table = report.parser(__doc__, only=SIZES).parse_args(), []
    with tempfile.TemporaryDirectory() as storage:
        sets(storage, 2)  # The costs of a first use.
        columns(storage, 2)
    for name in report.chosen(SIZES, options.only):
        sizes, seconds = SIZES[name], []
        for size in sizes:
            with tempfile.TemporaryDirectory() as storage:
                seconds.append(globals()[name](storage, size))
        growth = (seconds[-1] / sizes[-1]) / (seconds[0] / sizes[0])
        times = [f"{each * 1e3:,.0f}" for each in seconds]
        table.append([f"{sizes[0]:,} {name}", *times, f"{growth:.1f}x"])
    report.table(["size", "CPU ms", "at 2x", "at 4x", "at 8x", "growth for each"], table)


if __name__ == "__main__":
    main()
