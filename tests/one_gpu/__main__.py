"""Run the tests and the benchmark that need only one GPU, and write one report.

    python tests/one_gpu

Ray, MLflow, a network and an installed raytrainer are not needed. The command runs in parts, each
with a share of the time limit, and rewrites the report after each. It exits with 1 if any fails.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import parts
import process_tree
import summary


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python tests/one_gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--report", type=Path, default=Path("build/one_gpu.md"), help="default: %(default)s")
    add("--seconds", type=float, default=560, help="the time limit (default: %(default)s)")
    add(
        "--only", nargs="+", choices=[part.name for part in parts.PARTS[1:]], help="run these parts"
    )
    return parser.parse_args()


def run(chosen, seconds, path):
    """Run the parts, keep the report at `path` up to date, and return whether all have passed.

    A part may use all the time that is left, except the shares of the parts after it.
    """
    end, all_shares = time.monotonic() + seconds, sum(part.share for part in chosen)
    outcomes = [parts.Outcome(part.name) for part in chosen]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        for number, (part, outcome) in enumerate(zip(chosen, outcomes, strict=True)):
            path.write_text(summary.markdown(outcomes), "utf-8")
            reserved = seconds * sum(later.share for later in chosen[number + 1 :]) / all_shares
            with tempfile.TemporaryDirectory(prefix="rt-") as folder:
                part.run(outcome, Path(folder), end - reserved)
            print(f"{part.name}: {outcome.status} after {outcome.seconds:.0f} s", flush=True)
            if isinstance(part, parts.Machine) and outcome.status == "failed":
                break
    finally:
        path.write_text(summary.markdown(outcomes), "utf-8")
        print(f"{summary.verdict(outcomes)} The report is in {path}.")
    return all(outcome.status == "passed" for outcome in outcomes)


def main():
    options = parse_arguments()
    machine, *others = parts.PARTS
    chosen = [machine, *(part for part in others if not options.only or part.name in options.only)]
    os.environ.update(parts.environment(os.environ))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    process_tree.adopt_orphans()
    try:
        return int(not run(chosen, options.seconds, options.report))
    except KeyboardInterrupt:
        return 1


if __name__ == "__main__":
    sys.exit(main())
