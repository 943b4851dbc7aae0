"""The traceback of a failed run is stored with it, without the credentials in its message."""

import json

import helpers
import pytest
from cases.tracebacks import assert_stored

import raytrainer as rt
from raytrainer.cli.commands import show


def lookup():
    raise KeyError("https://me:hunter2@host/row")


def step(model, batch):
    if rt.context().step == 2 and rt.context().rank == rt.context().world_size - 1:
        lookup()
    return helpers.mse(model, batch)


@pytest.mark.parametrize("workers", [0, 2])
def test_log_and_show_have_the_traceback_until_the_run_succeeds(trainer, tmp_path, capsys, workers):
    runner, run = trainer(name="r", workers=workers), tmp_path / "runs/r"
    with pytest.raises(rt.TrainingError):
        runner.fit(helpers.learner(step=step), helpers.loader())
    assert capsys.readouterr() == ("", "")  # The error itself shows it.
    assert_stored(run, capsys)
    runner.fit(helpers.learner(), helpers.loader())
    show(str(run), as_json=True)
    assert json.loads(capsys.readouterr().out)["traceback"] is None


def test_traceback_is_stored_if_the_model_cannot_be_built_and_there_is_no_log_file(
    trainer, tmp_path, capsys
):
    with pytest.raises(rt.TrainingError):
        trainer(name="r", log_file=False).fit(helpers.learner(model=lookup), helpers.loader())
    show(str(tmp_path / "runs/r"), as_json=True)
    assert "in lookup" in json.loads(capsys.readouterr().out)["traceback"]
