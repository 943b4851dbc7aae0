"""Tests that a user's listener gets all that the loggers get, in public and documented events."""

import dataclasses
import json
from pathlib import Path

import helpers
import pytest
import torch

import raytrainer as rt
from raytrainer.tracking import events as ev


def logging_step(model, batch):
    context = rt.context()
    context.log("double", 2.0 * context.step)
    if context.step == 2:
        context.log("picture", rt.Image(torch.eye(3)))
        context.log("spread", rt.Histogram(torch.arange(5.0)))
        context.log("note", "hello")
    return helpers.mse(model, batch)


@pytest.mark.parametrize("role", ["loggers", "progress"])
def test_listener_gets_the_whole_record_in_public_events(trainer, role):
    listener = helpers.Events()
    params = {"data": {"name": "toy", "api_key": "k3Jx-listener-91Lq"}}
    settings = {role: [listener] if role == "loggers" else listener}
    configured = trainer(workers=2, epochs=2, params=params, **settings)
    learner = helpers.learner(step=logging_step, valid_step=helpers.mse)
    run = rt.open_run(configured.fit(learner, helpers.loader(), helpers.loader()).path)
    assert {type(event).__name__ for event in listener} - set(rt.__all__) == set()

    stored = json.loads(Path(run.path, "run.json").read_text())
    [described] = listener.of(rt.RunDescribed)
    assert vars(described) == {
        k: stored[k] for k in ("settings", "params", "versions", "git_commit")
    }
    assert described.params == {"data": {"name": "toy", "api_key": "***"}}
    media = [event.data for event in listener.of(rt.MediaLogged)]
    files = [path for path in Path(run.path, "media").iterdir() if path.suffix != ".txt"]
    assert len(media) == 2
    assert sorted(media) == sorted(path.read_bytes() for path in files)
    assert {event.text for event in listener.of(rt.TextLogged)} == {"hello"}
    rows = [row for event in listener.of(rt.ValuesLogged) for row in event.rows]
    assert [row.values["double"] for row in rows] == run.steps()["double"].to_pylist()
    steps = [step for event in listener.of(rt.StepsDone) for step in event.steps]
    assert [step.loss for step in steps] == run.steps()["loss"].to_pylist()
    history = []
    for event in listener.of(rt.HistoryChanged):
        history[event.start :] = event.rows
    assert history == run.history
    assert listener.of(rt.RunEnded)[-1].status == "completed"


def test_every_event_is_documented_with_its_fields_or_is_kept_from_listeners():
    section = (helpers.ROOT / "docs/api.md").read_text().partition("## Events")[2]
    rows = {line.split("`")[1]: line for line in section.splitlines() if line.startswith("| `")}
    for kind in ev.Event.__subclasses__():
        if issubclass(kind, ev.InternalEvent):
            continue
        assert getattr(rt, kind.__name__) is kind
        for field in dataclasses.fields(kind):
            assert f"`{field.name}`" in rows[kind.__name__]
            assert f"{field.name}: " in kind.__doc__
