"""Tests the W&B logger with W&B's real client, against a server on loopback that has outages."""

import json
import shutil
from pathlib import Path

import helpers
import pytest
import torch
from wandb_runs import WandBServer, assert_copy_of, client_processes, points

import raytrainer as rt
from raytrainer.loggers.wandb import journal
from raytrainer.loggers.wandb.logger import WandBLogger
from raytrainer.tracking import dispatch

SCRIPT = """
    import os, sys, helpers, raytrainer as rt

    def wait_and_die(context):
        helpers.wait_until(lambda: os.path.exists("die"))
        os.kill(os.getpid(), 9)

    trainer = rt.Trainer(
        name="r", workers=0, device="cpu", epochs=4, loggers=[rt.WandB(every_steps=1)],
        callbacks=[helpers.At(8, wait_and_die)],
    )
    trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())
"""


@pytest.fixture
def server(monkeypatch):
    server = WandBServer()
    monkeypatch.setenv("WANDB_BASE_URL", server.uri)
    monkeypatch.setenv("WANDB_API_KEY", "0f3a9c" * 6 + "77ab")
    monkeypatch.setattr(dispatch, "_SYNC_INTERVAL_SECONDS", 0.2)
    yield server
    server.close()
    assert client_processes() == []


@pytest.fixture
def fit(trainer):
    def fit(*callbacks, epochs=2, step=helpers.mse):
        loggers = [rt.WandB(every_steps=1)]
        configured = trainer(
            name="r", epochs=epochs, loggers=loggers, callbacks=callbacks, if_exists="resume"
        )
        return configured.fit(helpers.learner(step=step), helpers.loader(), helpers.loader())

    return fit


def log_of(result):
    return Path(result.path, "experiment.log").read_text()


def wait_for_stream(server, status):
    def has_streamed():
        return any("file_stream" in path and got == status for path, _, got in server.requests)

    helpers.wait_until(has_streamed)


def test_killed_driver_and_rows_that_never_arrived(server, fit, tmp_path):
    with helpers.python(SCRIPT, cwd=tmp_path) as script:
        helpers.wait_until(lambda: any(len(run.rows) > 3 for run in server.runs.values()))
        clients = client_processes()
        folder = Path(clients[0].environ()["TMPDIR"])
        (tmp_path / "die").touch()
        script.communicate()
    assert len(clients) == 2
    helpers.assert_all_end(clients)
    assert not folder.exists()
    [run] = server.runs.values()
    del run.rows[3:]
    shutil.rmtree(rt.open_run(tmp_path / "runs/r").checkpoints[-1].path)
    result = fit(epochs=4)
    assert (len(server.runs), run.exit_code) == (1, 0)
    assert_copy_of(run.rows, result.path)
    assert not Path(result.path, "wandb").exists()


def test_resumes_continue_one_run_and_upload_only_the_record(server, fit, monkeypatch):
    def step(model, batch):
        if rt.context().step == 2:
            rt.context().log("picture", rt.Image(torch.eye(3)))
        return helpers.mse(model, batch)

    monkeypatch.setattr(journal, "_PART_VALUES", 5)
    assert fit(helpers.stop_at(4), step=step).status == "interrupted"
    [run] = server.runs.values()
    assert run.exit_code == 255
    del run.rows[1:]
    result = fit(epochs=3, step=step)
    assert_copy_of(run.rows, result.path)
    assert [step for step, _ in points(run.rows, "picture")] == [2]
    assert json.loads(run.fields["config"])["epochs"] == {"value": 3}
    uploads = {path.split("/")[2] for path, _, _ in server.requests if path.startswith("/upload")}
    assert uploads == {"media", "config.yaml", "wandb-summary.json"}

    Path(result.path, "metrics/wandb/000000.json").write_text("{")
    run.rows.clear()
    assert "as a new run" in log_of(fit(epochs=4, step=step))
    assert_copy_of([*server.runs.values()][1].rows, result.path)


@pytest.mark.parametrize("problem", ["closed port", "no login", "refused rows", "frozen client"])
def test_training_ends_and_sync_sends_the_rest(server, fit, monkeypatch, problem):
    def freeze(context):
        wait_for_stream(server, 200)
        for process in client_processes():
            process.suspend()

    with monkeypatch.context() as patch:
        if problem in ("closed port", "frozen client"):
            patch.setattr(WandBLogger, "exit_seconds", 2.0)
        if problem == "closed port":
            patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        elif problem == "no login":
            patch.delenv("WANDB_API_KEY")
        elif problem == "refused rows":
            patch.setattr(dispatch, "EXIT_SECONDS", 0.0)
            server.status, server.failing = 400, "file_stream"
        result = fit(*[helpers.At(4, freeze)] * (problem == "frozen client"))
    assert result.status == "completed"
    assert "W&B is behind" in log_of(result)
    assert ("API key" in log_of(result)) == (problem == "no login")
    assert client_processes() == []
    server.status = None
    assert helpers.cli_in_process("sync", result.path).returncode == 0
    [run] = server.runs.values()
    assert_copy_of(run.rows, result.path)
    assert run.exit_code == 0


def test_client_that_gives_up_is_replaced_during_training(server, fit):
    def end_the_outage(context):
        wait_for_stream(server, 400)
        server.status = None
        wait_for_stream(server, 200)

    server.status, server.failing = 400, "file_stream"
    result = fit(helpers.At(4, end_the_outage))
    [run] = server.runs.values()
    assert_copy_of(run.rows, result.path)
