"""A job of one step on two workers, from launch to exit, and its second call in `keep_workers`.

`ddp` is a bare script under torchrun. The contenders are launched in turn.
"""

import contenders
import harness
import report

RUN = {"workload": "mlp", "steps": 1}
NAMES = ("raytrainer", "ray-train", "lightning", "ddp")


def main():
    options = report.parser(__doc__, only=NAMES, repeats=6).parse_args()
    seconds = {name: [] for name in report.chosen(NAMES, options.only)}
    for name in report.in_turn(list(seconds), options.repeats):
        outcome = contenders.launch(RUN | {"contender": name})
        assert outcome.records, f"{name} took no step"
        seconds[name].append(outcome.seconds)
    report.against_ours("launch to exit", seconds)
    target, run = "contenders.with_raytrainer:twice", RUN | {"contender": "raytrainer"}
    rows = [harness.launch(target, run=run).records[-1] for _ in range(options.repeats)]
    first, second = zip(*(row["seconds"] for row in rows), strict=True)
    cells = [report.spread(first), report.spread(second), report.paired(second, first)]
    report.table(["first call, s", "second call, s", "over the first"], [cells])


if __name__ == "__main__":
    main()
