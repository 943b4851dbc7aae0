"""The small MLP's step in the working tree, beside that of a git revision.

Each trains on two workers, with the settings of `steps.py`. Both runs are alive at once, and take
turns of 100 steps, so that the machine's drift hits them alike. All steps count, with each epoch's
end and its save. A repeat is an epoch of 1,000 steps.
"""

import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles

import harness
import report

ROOT = Path(__file__).resolve().parents[1]
_TURN, _EPOCH = 100, 1000


def take_turns(folder, side, epochs):
    from contenders.with_raytrainer import learner
    from workloads import Run

    import raytrainer as rt

    class Turns(rt.Callback):
        """Each worker hands a baton to the worker of its rank on the other side."""

        def on_start(self, context):
            pipes = (Path(folder, f"{whose}-{context.rank}") for whose in (side, 1 - side))
            self.own, self.other = (os.open(pipe, os.O_RDWR) for pipe in pipes)
            self.seconds = []
            self.wait()

        def on_step_end(self, context):
            if context.step % _TURN == 0:
                self.seconds.append(time.perf_counter() - self.began)
                os.write(self.other, b".")
                if context.step < epochs * _EPOCH:
                    self.wait()
                elif context.rank == 0:
                    harness.record(seconds=self.seconds)

        def wait(self):
            os.read(self.own, 1)
            self.began = time.perf_counter()

    run = Run("raytrainer", "mlp", _EPOCH)
    Path(folder, f"launched-{side}").touch()
    trainer = rt.Trainer(
        epochs=epochs, workers=harness.WORKERS, threads=1, progress="plain", callbacks=[Turns()]
    )
    trainer.fit(learner(run.model), run.loader)


def measure(sources, folder, epochs):
    """Each side's milliseconds for a step, by epoch. The first and the last are not counted."""
    launches, batons = [], []
    for side in (0, 1):
        for rank in range(harness.WORKERS):
            os.mkfifo(pipe := folder / f"{side}-{rank}")
            batons.append(os.open(pipe, os.O_RDWR))
    for baton in batons[: harness.WORKERS]:
        os.write(baton, b".")
    with ThreadPoolExecutor() as threads:
        for side, source in enumerate(sources):
            os.environ["PYTHONPATH"] = str(source)
            arguments = {"folder": str(folder), "side": side, "epochs": epochs + 2}
            launches.append(threads.submit(harness.launch, "revision:take_turns", **arguments))
            while not ((folder / f"launched-{side}").exists() or launches[-1].done()):
                time.sleep(0.2)
    turns = _EPOCH // _TURN
    return [
        [sum(seconds[n * turns :][:turns]) / _EPOCH * 1e3 for n in range(1, epochs + 1)]
        for seconds in (launch.result().records[0]["seconds"] for launch in launches)
    ]


def main():
    parser = report.parser(__doc__, repeats=20)
    parser.add_argument("revision")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as other:
        command = ["git", "archive", "--end-of-options", options.revision, "raytrainer"]
        packed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", other], input=packed, check=True)
        times = measure([ROOT, other], Path(other), options.repeats)
    ratios = [now / then for now, then in zip(*times, strict=True)]
    low, _, high = quantiles(ratios)
    report.table(
        ["the working tree, ms", f"{options.revision}, ms", "ratio"],
        [[*map(report.spread, times), f"{median(ratios):.3f} ({low:.2f} to {high:.2f})"]],
    )


if __name__ == "__main__":
    main()
