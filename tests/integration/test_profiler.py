"""Traces, for a range of steps and on request."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import helpers
import pytest
import torch


def traces(result):
    found = sorted(Path(result.path, "profiles").glob("*"))
    return {path.name: json.loads(path.read_text())["traceEvents"] for path in found}


def test_each_worker_traces_the_range_and_the_result_is_the_same(trainer):
    learner, settings = helpers.learner(model=helpers.noisy_model), {"workers": 2, "epochs": 3}
    result = trainer(profile=range(3, 6), **settings).fit(learner, helpers.loader())
    plain = trainer(**settings).fit(learner, helpers.loader())
    helpers.assert_same_bits(result.model, plain.model)
    assert traces(plain) == {}
    assert list(traces(result)) == ["steps-3-5-worker-0.json", "steps-3-5-worker-1.json"]
    for events in traces(result).values():
        ours = [event for event in events if event.get("cat") == "raytrainer"]
        steps = [event for event in ours if event["name"].startswith("step")]
        phases = [event for event in ours if event not in steps]
        assert [event["name"] for event in steps] == ["step 3", "step 4", "step 5"]
        assert {event["name"] for event in phases} == {"loading", "computing", "waiting"}
        assert all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(phases))
        # Both clocks agree: each step's two layers lie inside it, while it is computing.
        layers = [e["ts"] + e["dur"] / 2 for e in events if e["name"] == "aten::linear"]
        inside = [sum(0 <= at - e["ts"] < e["dur"] for at in layers) for e in steps]
        assert inside == [2, 2, 2]


def test_a_run_that_ends_within_the_range_stores_what_there_is(trainer):
    result = trainer(profile=range(2, 50)).fit(helpers.learner(), helpers.loader())
    assert list(traces(result)) == ["steps-2-3-worker-0.json"]


def test_a_trace_that_fails_is_one_warning(trainer, caplog):
    with torch.profiler.profile(acc_events=True):
        result = trainer(profile=range(1, 4)).fit(helpers.learner(), helpers.loader())
    assert (result.status, caplog.text.count("another torch.profiler")) == ("completed", 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_live_run_is_asked_twice_through_its_storage(trainer, tmp_path, workers):
    command = f"{sys.executable} -m raytrainer"
    script = f"{command} profile r --steps 2 && {command} profile r; {command} stop r --no-wait"
    askers = []

    class Asking(helpers.Events):
        def handle(self, events):
            if not askers and any(hasattr(event, "steps") for event in events):
                options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
                askers.append(subprocess.Popen(script, shell=True, **options))

    own = trainer(name="r", workers=workers, max_steps=10**7, progress=Asking())
    result = own.fit(helpers.learner(), helpers.loader(20_000))
    named = [Path(line).name for line in askers[0].communicate()[0].splitlines()[:-1]]
    assert sorted(named) == list(traces(result))
    spans = [tuple(map(int, name.split("-")[1:3])) for name in named]
    assert len(set(spans)) == 2
    assert [last - first + 1 for first, last in spans] == sorted([2, 5] * max(workers, 1))
