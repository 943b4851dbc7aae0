"""A job of one step on two workers, from launch to exit. `ddp` is a bare script under torchrun."""

import contenders
import report

NAMES = ("raytrainer", "ray-train", "lightning", "ddp")


def main():
    options = report.parser(__doc__, only=NAMES, repeats=6).parse_args()
    seconds = {name: [] for name in report.chosen(NAMES, options.only)}
    for name in report.in_turn(list(seconds), options.repeats):
        outcome = contenders.launch({"contender": name, "workload": "mlp", "steps": 1})
        assert outcome.records, f"{name} took no step"
        seconds[name].append(outcome.seconds)
    report.against_ours("launch to exit", seconds)


if __name__ == "__main__":
    main()
