"""Measure the cost of the correctness checks: those in every run, and `Trainer.check`.

- always: the share of rank 0's time that the built-in checks take, over three shuffled epochs of
  the Fashion-MNIST MLP on two workers, with a validation and a save after each. That share is below
  the noise between two runs, so each check is timed where it runs. Its time includes waiting for
  the other worker.
- check: `Trainer.check` on the digits example, from launch to exit, with a private Ray.

    python benchmarks/verifying.py --only always
"""

import runpy
import sys
import time
from collections import Counter
from pathlib import Path

import harness
import report

ROOT = Path(__file__).resolve().parents[1]
_STEPS, _EPOCHS = 468, 3


def instrument_checks():
    """Wrap each check in a timer. Return a counter of their seconds, which grows as they run."""
    from raytrainer.data.resume import epoch_reader
    from raytrainer.train import callbacks, loss_planner, rank_consistency

    seconds = Counter()

    def add_timer(label, owner, name):
        function = getattr(owner, name)

        def timed(*arguments, **options):
            began = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                seconds[label] += time.perf_counter() - began

        setattr(owner, name, timed)

    add_timer("the state can be saved", callbacks.CallbackRunner, "_check_storable")
    add_timer("the replicas agree", rank_consistency.ConsistencyChecker, "sync_replicas")
    add_timer("the loss is a mean", loss_planner.LossPlanner, "prepare")
    add_timer("the data resumes correctly", epoch_reader.EpochReader, "seek")
    add_timer("the data resumes correctly", epoch_reader.EpochReader, "capture_state")
    return seconds


def measure_builtin_checks(data):
    """Train, and record each check's percentage of rank 0's time."""
    from contenders.with_raytrainer import learner
    from torch.utils.data import DataLoader
    from workloads import Run

    import raytrainer as rt

    run = Run("raytrainer", "fashion", _STEPS, data=data)

    class ShareRecorder(rt.Callback):
        """Starts the timers on each worker, and records rank 0's shares after the last epoch."""

        def on_start(self, context):
            self.seconds, self.began = instrument_checks(), time.perf_counter()

        def on_epoch_end(self, context):
            if context.epoch == _EPOCHS and context.rank == 0:
                total = time.perf_counter() - self.began
                harness.record(
                    **{name: 100 * spent / total for name, spent in self.seconds.items()}
                )

    trainer = rt.Trainer(
        epochs=_EPOCHS,
        workers=harness.WORKERS,
        threads=1,
        progress="plain",
        callbacks=[ShareRecorder()],
    )
    trainer.fit(
        learner(run.model),
        lambda: DataLoader(run.dataset(_STEPS), 128, shuffle=True),
        lambda: DataLoader(run.dataset(8), 512),
    )


def check_digits():
    """Run the digits example with `check` in place of `fit`, and exit with its outcome."""
    import raytrainer as rt

    def check_instead_of_fit(trainer, *arguments):
        sys.exit(0 if trainer.check(*arguments).ok else 1)

    rt.Trainer.fit, sys.argv[1:] = check_instead_of_fit, []
    runpy.run_path(str(ROOT / "examples/digits.py"), run_name="__main__")


def main():
    """Run the chosen measurements, and print a table for each."""
    parser = report.parser(__doc__, only=["always", "check"], repeats=3)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    options = parser.parse_args()
    chosen, repeats = report.chosen(["always", "check"], options.only), range(options.repeats)
    if "always" in chosen:
        data = str(options.data.resolve())
        runs = [
            harness.launch("verifying:measure_builtin_checks", data=data).records[0]
            for _ in repeats
        ]
        runs = [run | {"all": sum(run.values())} for run in runs]
        rows = [[name, report.spread([run[name] for run in runs], 3)] for name in runs[0]]
        report.table(["the check that", "% of the time"], rows)
    if "check" in chosen:
        seconds = [harness.launch("verifying:check_digits").seconds for _ in repeats]
        report.table(["check on the digits, seconds"], [[report.spread(seconds, 1)]])


if __name__ == "__main__":
    main()
