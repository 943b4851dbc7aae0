"""A step of the working tree beside that of a git revision, on the small MLP unless told.

Both are launched in turn, there and back again, with the settings of `steps.py`. Each launch
times several runs, and counts with their median. The result is the median of paired ratios.
"""

import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import contenders
import report
from steps import EPOCH_STEPS

ROOT = Path(__file__).resolve().parents[1]


def step_ms(source, options):
    run = {"contender": options.contender, "workload": options.workload, "data": options.data}
    steps = EPOCH_STEPS[options.workload]
    runs = [run | {"steps": steps, "warmup": steps // 10, "number": n} for n in range(6)]
    os.environ["PYTHONPATH"] = str(source)
    records = contenders.launch(runs).records
    # The first run takes the costs of a first use.
    return median(max(row["ms"] for row in records if row["number"] == n) for n in range(1, 6))


def main():
    parser = report.parser(__doc__, repeats=6)
    parser.add_argument("revision")
    parser.add_argument("--workload", choices=list(EPOCH_STEPS), default="mlp")
    ours = [name for name in contenders.MODULES if name.startswith("raytrainer")]
    parser.add_argument("--contender", choices=ours, default="raytrainer")
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as other:
        command = ["git", "archive", "--end-of-options", options.revision, "raytrainer"]
        packed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", other], input=packed, check=True)
        times = {ROOT: [], other: []}
        for source in report.in_turn(list(times), options.repeats):
            times[source].append(step_ms(source, options))
    ratios = [now / then for now, then in zip(times[ROOT], times[other], strict=True)]
    report.table(
        ["the working tree, ms", f"{options.revision}, ms", "ratio"],
        [[*(report.spread(each, 3) for each in times.values()), report.spread(ratios)]],
    )


if __name__ == "__main__":
    main()
