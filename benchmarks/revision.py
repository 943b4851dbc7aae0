"""A step in the working tree, beside that of a git revision. The method is that of `steps.py`."""

import subprocess
import tempfile
from pathlib import Path

import contenders
import report
import steps

ROOT = Path(__file__).resolve().parents[1]


def main():
    parser = report.parser(__doc__, repeats=1)
    parser.add_argument("revision")
    parser.add_argument("--workload", choices=steps.EPOCH_STEPS, default="mlp")
    ours = [name for name in contenders.MODULES if name.startswith("raytrainer")]
    parser.add_argument("--contender", choices=ours, default="raytrainer")
    steps.add_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as other:
        command = ["git", "archive", "--end-of-options", options.revision, "raytrainer"]
        packed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", other], input=packed, check=True)
        now, then = steps.measure([options.contender] * 2, options.workload, options, (ROOT, other))
    report.table(
        ["the working tree, ms", f"{options.revision}, ms", "ratio"],
        [[report.spread(now.ms), report.spread(then.ms), report.paired(now.ms, then.ms)]],
    )


if __name__ == "__main__":
    main()
