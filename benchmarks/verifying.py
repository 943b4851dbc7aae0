"""What it costs to verify the promise.

always: the share of worker 0's time that the checks of every run take, over three epochs of the
Fashion-MNIST MLP on two workers, shuffled, with a validation and a save after each. That is less
than the drift between two runs, so each check is timed where it runs. Waiting for the other worker
in a check counts as the check's.
check: `Trainer.check` on the digits example, from launch to exit, with a Ray of its own.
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


def time_the_checks():
    """Returns their seconds by name, which grow as they run."""
    from raytrainer.data.resume import epochs
    from raytrainer.train import callbacks, consistency, loss_planner

    seconds = Counter()

    def watch(what, owner, name):
        function = getattr(owner, name)

        def timed(*arguments, **options):
            began = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                seconds[what] += time.perf_counter() - began

        setattr(owner, name, timed)

    watch("the state can be saved", callbacks.CallbackRunner, "_check_storable")
    watch("the replicas agree", consistency.ConsistencyChecker, "sync_replicas")
    watch("the loss is a mean", loss_planner.LossPlanner, "prepare")
    watch("the data's place", epochs.EpochReader, "seek")
    watch("the data's place", epochs.EpochReader, "capture_state")
    return seconds


def always(data):
    from contenders.with_raytrainer import learner
    from torch.utils.data import DataLoader
    from workloads import Run

    import raytrainer as rt

    run = Run("raytrainer", "fashion", _STEPS, data=data)

    class Shares(rt.Callback):
        def on_start(self, context):
            self.seconds, self.began = time_the_checks(), time.perf_counter()

        def on_epoch_end(self, context):
            if context.epoch == _EPOCHS and context.rank == 0:
                total = time.perf_counter() - self.began
                harness.record(**{name: 100 * each / total for name, each in self.seconds.items()})

    trainer = rt.Trainer(
        epochs=_EPOCHS, workers=harness.WORKERS, threads=1, progress="plain", callbacks=[Shares()]
    )
    trainer.fit(
        learner(run.model),
        lambda: DataLoader(run.dataset(_STEPS), 128, shuffle=True),
        lambda: DataLoader(run.dataset(8), 512),
    )


def check():
    import raytrainer as rt

    def instead(trainer, *arguments):
        sys.exit(0 if trainer.check(*arguments).ok else 1)

    rt.Trainer.fit, sys.argv[1:] = instead, []
    runpy.run_path(str(ROOT / "examples/digits.py"), run_name="__main__")


def main():
    parser = report.parser(__doc__, only=["always", "check"], repeats=3)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    options = parser.parse_args()
    chosen, repeats = report.chosen(["always", "check"], options.only), range(options.repeats)
    if "always" in chosen:
        data = str(options.data.resolve())
        runs = [harness.launch("verifying:always", data=data).records[0] for _ in repeats]
        runs = [run | {"all": sum(run.values())} for run in runs]
        rows = [[name, report.spread([run[name] for run in runs], 3)] for name in runs[0]]
        report.table(["the check that", "% of the time"], rows)
    if "check" in chosen:
        seconds = [harness.launch("verifying:check").seconds for _ in repeats]
        report.table(["check on the digits, seconds"], [[report.spread(seconds, 1)]])


if __name__ == "__main__":
    main()
