"""Runs the benchmark of context and tensor parallelism on tiny models, in real processes."""

import subprocess
import sys

import helpers
import pytest


@pytest.mark.parametrize(("part", "text"), [("speed", "| tiny |"), ("memory", "tensor peers hold")])
def test_benchmark_runs_and_reports(part, text):
    """The speed part fails unless raytrainer reaches the loss of `parallelize_module`."""
    script = [helpers.ROOT / "benchmarks/model_parallel.py", "--tiny", "--repeats=1"]
    done = subprocess.run([sys.executable, *script, "--only", part], capture_output=True, text=True)
    assert (done.returncode, text in done.stdout) == (0, True), done.stderr
