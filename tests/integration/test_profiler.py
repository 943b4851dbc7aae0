"""Tests profiler traces, for a range of steps and on request from the command line."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import helpers
import pytest
import torch


def traces(result):
    """Return the events of each of a run's trace files, by file name."""
    paths = sorted(Path(result.path, "profiles").glob("*"))
    return {path.name: json.loads(path.read_text())["traceEvents"] for path in paths}


def test_each_worker_traces_the_range_without_changing_the_result(trainer):
    learner, settings = helpers.learner(model=helpers.noisy_model), {"workers": 2, "epochs": 3}
    result = trainer(profile=range(3, 6), **settings).fit(learner, helpers.loader())
    plain = trainer(**settings).fit(learner, helpers.loader())
    helpers.assert_same_bits(result.model, plain.model)
    assert traces(plain) == {}
    assert list(traces(result)) == ["steps-3-5-worker-0.json", "steps-3-5-worker-1.json"]
    for events in traces(result).values():
        annotations = [event for event in events if event.get("cat") == "raytrainer"]
        steps = [event for event in annotations if event["name"].startswith("step")]
        phases = [event for event in annotations if event not in steps]
        assert [event["name"] for event in steps] == ["step 3", "step 4", "step 5"]
        assert {event["name"] for event in phases} == {"loading", "computing", "waiting"}
        assert all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(phases))
        # Both clocks agree: each step's two layers lie inside it, in its computing phase.
        layers = [e["ts"] + e["dur"] / 2 for e in events if e["name"] == "aten::linear"]
        inside = [sum(0 <= at - e["ts"] < e["dur"] for at in layers) for e in steps]
        assert inside == [2, 2, 2]


def test_run_that_ends_inside_the_range_stores_a_partial_trace(trainer):
    result = trainer(profile=range(2, 50)).fit(helpers.learner(), helpers.loader())
    assert list(traces(result)) == ["steps-2-3-worker-0.json"]


def test_failed_trace_gives_one_warning(trainer, caplog):
    with torch.profiler.profile(acc_events=True):
        result = trainer(profile=range(1, 4)).fit(helpers.learner(), helpers.loader())
    assert (result.status, caplog.text.count("another torch.profiler")) == ("completed", 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_profile_command_traces_a_live_run_twice(trainer, tmp_path, workers):
    command = f"{sys.executable} -m raytrainer"
    script = f"{command} profile r --steps 2 && {command} profile r; {command} stop r --no-wait"
    commands = []

    class RunCommands(helpers.Events):
        def handle(self, events):
            if not commands and any(hasattr(event, "steps") for event in events):
                options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
                commands.append(subprocess.Popen(script, shell=True, **options))

    endless = trainer(name="r", workers=workers, max_steps=10**7, progress=RunCommands())
    result = endless.fit(helpers.learner(), helpers.loader(20_000))
    reported = [Path(line).name for line in commands[0].communicate()[0].splitlines()[:-1]]
    assert sorted(reported) == list(traces(result))
    spans = [tuple(map(int, name.split("-")[1:3])) for name in reported]
    assert len(set(spans)) == 2
    assert [last - first + 1 for first, last in spans] == sorted([2, 5] * max(workers, 1))
