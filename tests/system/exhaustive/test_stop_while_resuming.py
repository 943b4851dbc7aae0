"""`raytrainer stop`, from another process, on a run that has not reached its first step yet.

The representative cases are in tests/unit/cli/test_cli.py.
"""

import subprocess
import sys

import helpers


def test_stop_waits_for_a_run_that_is_still_resuming(trainer, tmp_path):
    trainer(name="r").fit(helpers.learner(), helpers.loader())
    command = [sys.executable, "-m", "raytrainer", "stop", tmp_path / "runs/r"]
    stoppers = []

    def slow_model():
        stoppers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        helpers.wait_until((tmp_path / "runs/r/stop.json").exists)
        return helpers.linear()

    result = trainer(name="r", epochs=10**6).fit(
        helpers.learner(model=slow_model), helpers.loader()
    )
    assert stoppers[0].communicate()[0] == f"r: interrupted, saved at step {result.steps:,}\n"
