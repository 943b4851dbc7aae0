"""The traceback of a failed run is stored with it."""

import json

import helpers
import pytest
import servers

import raytrainer as rt
from raytrainer.cli.commands import show

FAILING = """
    import helpers, raytrainer as rt

    def lookup():
        raise KeyError("https://me:hunter2@host/row")

    def step(model, batch):
        if rt.context().step == 2 and rt.context().rank == rt.context().world_size - 1:
            lookup()
        return helpers.mse(model, batch)

    try:
        rt.Trainer(name="r", device="cpu", loggers=[]).fit(helpers.learner(step=step), helpers.loader())
    except rt.TrainingError:
        pass
"""


def lookup():
    raise KeyError("https://me:hunter2@host/row")


def step(model, batch):
    if rt.context().step == 2 and rt.context().rank == rt.context().world_size - 1:
        lookup()
    return helpers.mse(model, batch)


def assert_stored(run, capsys):
    show(str(run))
    for text in (capsys.readouterr().out, (run / "experiment.log").read_text()):
        assert text.count("Traceback (most recent call last)") == 1
        assert ("in step\n" in text, "in lookup\n" in text) == (True, True)
        assert "KeyError: 'https://host/row'" in text
    assert b"hunter2" not in helpers.stored_bytes(run)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_log_and_show_have_it_until_the_run_is_mended(trainer, tmp_path, capsys, workers):
    own, run = trainer(name="r", workers=workers), tmp_path / "runs/r"
    with pytest.raises(rt.TrainingError):
        own.fit(helpers.learner(step=step), helpers.loader())
    assert capsys.readouterr() == ("", "")  # The error itself shows it.
    assert_stored(run, capsys)
    own.fit(helpers.learner(), helpers.loader())
    show(str(run), as_json=True)
    assert json.loads(capsys.readouterr().out)["traceback"] is None


def test_also_if_the_model_cannot_be_built_and_there_is_no_log_file(trainer, tmp_path, capsys):
    with pytest.raises(rt.TrainingError):
        trainer(name="r", log_file=False).fit(helpers.learner(model=lookup), helpers.loader())
    show(str(tmp_path / "runs/r"), as_json=True)
    assert "in lookup" in json.loads(capsys.readouterr().out)["traceback"]


@pytest.mark.slow
def test_under_torchrun_also_from_another_rank(tmp_path, capsys):
    servers.torchrun(FAILING, cwd=tmp_path)
    assert_stored(tmp_path / "runs/r", capsys)
