"""Measure a training step in the working tree, against the same step at a git revision.

Both sides run the working tree's benchmark code; only the `raytrainer` package differs. The timing
method is that of `steps.py`.

    python benchmarks/revision.py HEAD~1 --workload mlp
"""

import subprocess
import tempfile
from pathlib import Path

import contenders
import report
import steps

ROOT = Path(__file__).resolve().parents[1]


def main():
    """Extract the revision's package to a temporary folder, and time both versions in turns."""
    parser = report.parser(__doc__, repeats=1)
    parser.add_argument("revision")
    parser.add_argument("--workload", choices=steps.EPOCH_STEPS, default="mlp")
    raytrainer_contenders = [name for name in contenders.MODULES if name.startswith("raytrainer")]
    parser.add_argument("--contender", choices=raytrainer_contenders, default="raytrainer")
    steps.add_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as old_tree:
        command = ["git", "archive", "--end-of-options", options.revision, "raytrainer"]
        archive = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", old_tree], input=archive, check=True)
        current, old = steps.measure(
            [options.contender] * 2, options.workload, options, (ROOT, old_tree)
        )
    report.table(
        ["the working tree, ms", f"{options.revision}, ms", "ratio"],
        [[report.spread(current.ms), report.spread(old.ms), report.paired(current.ms, old.ms)]],
    )


if __name__ == "__main__":
    main()
