"""The small MLP's step in the working tree, beside that of a git revision.

Each has two warm workers, with the settings of `steps.py`. They take turns at runs of 1,000 timed
steps, there and back again, so that the machine's drift hits both alike. The result is the median
of the pairs' ratios, with its quartiles.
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
_PATIENCE_SECONDS = 300


def wait_for(path):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The other side never made {path.name}")
        time.sleep(0.2)


def take_turns(folder, side, turns, end):
    from contenders import with_raytrainer
    from workloads import Run

    Path(folder, f"launched-{side}").touch()
    with with_raytrainer.warm_workers():
        for turn in turns:
            wait_for(Path(folder, f"turn-{turn}"))
            with_raytrainer.fit(Run("raytrainer", "mlp", 1000, 100, number=turn), harness.WORKERS)
            Path(folder, f"turn-{turn + 1}").touch()
        wait_for(Path(folder, f"turn-{end}"))  # Ending would disturb the other side's last run.


def measure(sources, folder, pairs):
    """Each side's times. A first pair takes the costs of a first use, and is not counted."""
    order, launches = report.in_turn([0, 1], pairs + 1), []
    with ThreadPoolExecutor() as threads:
        for side, source in enumerate(sources):
            turns = [turn for turn, whose in enumerate(order) if whose == side]
            os.environ["PYTHONPATH"] = str(source)
            arguments = {"folder": str(folder), "side": side, "turns": turns, "end": len(order)}
            launches.append(
                (turns, threads.submit(harness.launch, "revision:take_turns", **arguments))
            )
            wait_for(folder / f"launched-{side}")
        (folder / "turn-0").touch()
    return [
        [max(row["ms"] for row in done.result().records if row["number"] == n) for n in turns[1:]]
        for turns, done in launches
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
