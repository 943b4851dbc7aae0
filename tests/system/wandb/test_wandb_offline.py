"""Tests the W&B logger with W&B's real client, by reading back what it writes offline."""

import math
import os
import shutil
import tempfile
from pathlib import Path

import helpers
import PIL.Image
import psutil
import pyarrow.fs
import pytest
import torch
import wandb
from ray import tune
from wandb_runs import assert_copy_of, client_processes, offline_runs, points

import raytrainer as rt

LOGGERS = [rt.WandB(every_steps=1)]
SECRET = "0f3a9c" * 6 + "77ab"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Run offline in an empty folder, and check that no process or file is left behind."""
    (folder := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    before = set(Path(tempfile.gettempdir()).glob("rt-wandb-*"))
    yield
    helpers.assert_all_end(client_processes())  # A killed process's client ends by itself.
    helpers.wait_until(lambda: set(Path(tempfile.gettempdir()).glob("rt-wandb-*")) <= before)
    assert SECRET.encode() not in helpers.stored_bytes(tmp_path / "runs")


def fit(configured, **learner):
    return configured.fit(helpers.learner(**learner), helpers.loader(), helpers.loader())


def test_run_has_the_record_and_nothing_else(trainer, monkeypatch):
    names = ["picture", "../../up", "step", "_step", "long" * 50]

    def step(model, batch):
        context = rt.context()
        print("printed")
        context.log("odd", math.inf if context.step == 1 else math.nan)
        context.log("a*\ud800\n.b", 1.0)
        if context.step == 2:
            for name in names:
                context.log(name, rt.Image(torch.eye(3)))
            context.log("spread", rt.Histogram(torch.arange(5.0)))
            context.log("note", "<script>é</script>")
        return helpers.mse(model, batch)

    monkeypatch.setenv("WANDB_TAGS", "b")
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    Path("config-defaults.yaml").write_text("other:\n  value: 1\n")
    params = {"db": {"password": "p4ss-w0rd-x1", "from": "wandb-artifact://a/b/c:v0"}}
    params |= {"_wandb": 1, "": math.nan, "big": 10**30, "odd\ud800": "\ud800\0", "t": {"_type": 1}}
    logger = rt.WandB("tour", entity="team", tags=["a"], every_steps=1)
    result = fit(trainer(name="r", epochs=2, loggers=[logger], params=params), step=step)
    [run] = offline_runs(result.path)
    assert_copy_of(run.rows, result.path)
    info = run.info
    assert (info.project, info.entity, info.display_name) == ("tour", "team", "r")
    assert (list(info.tags), info.host, info.git.remote_url) == (["a", "b"], "", "")
    assert run.config["db"] == {"password": "***", "from": " wandb-artifact://a/b/c:v0"}
    assert run.config["epochs"] == 2
    assert (run.summary["raytrainer/status"], run.exit_codes) == ("completed", [0])
    assert str(points(run.rows, "step/odd")[:2]) == "[(1, inf), (2, nan)]"

    media = [v for row in run.rows for v in row.values() if isinstance(v, dict)]
    images = [PIL.Image.open(run.files / v["path"]) for v in media if v["_type"] == "image-file"]
    assert [image.size for image in images] == [(3, 3)] * len(names)
    assert [(step, sum(v["values"])) for step, v in points(run.rows, "spread")] == [(2, 5)]
    [(_, note)] = points(run.rows, "note")
    assert "&lt;script&gt;é" in (run.files / note["path"]).read_text()

    assert os.listdir(run.files) == ["media"]
    assert not run.kinds & {"output", "output_raw", "stats", "artifact", "environment"}
    stored = helpers.stored_bytes(run.files.parent)
    assert [text for text in (b"printed", b"p4ss", b'"other"') if text in stored] == []
    assert os.listdir() == ["config-defaults.yaml"]
    assert list(Path.home().rglob("*wandb*")) == []


def test_one_run_after_a_failure_and_a_rollback(trainer):
    def fail(context):
        raise RuntimeError("the first time")

    keep = rt.Checkpoints(keep=[rt.KeepLast(9)])
    settings = {"name": "r", "epochs": 4, "loggers": LOGGERS, "checkpoints": keep}
    configured = trainer(**settings, callbacks=[helpers.At(8, fail)])
    with pytest.raises(rt.TrainingError):
        fit(configured)
    stored = rt.open_run(configured.storage_path / "r")
    [failed] = offline_runs(stored.path)
    assert (failed.summary["raytrainer/status"], failed.exit_codes) == ("failed", [1])
    for checkpoint in stored.checkpoints[1:]:
        shutil.rmtree(checkpoint.path)
    [run] = offline_runs(fit(trainer(**settings, if_exists="resume")).path)
    assert (run.info.run_id, run.exit_codes) == (failed.info.run_id, [0])
    assert_copy_of(run.rows, stored.path)


def test_scripts_own_run_is_not_disturbed(trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path / "cache"))
    try:
        with wandb.init(dir=tmp_path / "own") as own:
            environment = dict(os.environ)
            logs = helpers.At(2, lambda context: wandb.log({"mine": 1}))
            result = fit(trainer(loggers=LOGGERS, callbacks=[logs]))
            assert wandb.run is own
            assert {
                k: v for k, v in os.environ.items() if "WANDB" in k
            }.items() <= environment.items()
            wandb.log({"mine": 2})
    finally:
        wandb.teardown()
    [mine], [ours] = offline_runs(tmp_path / "own"), offline_runs(result.path)
    assert [row["mine"] for row in mine.rows] == [1, 2]
    assert ours.info.run_id != mine.info.run_id == "mine"
    assert_copy_of(ours.rows, result.path)


def test_settings_file_and_other_storage(trainer, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nmode = offline\nproject = filed\n")
    (tmp_path / "runs").mkdir()
    filesystem = pyarrow.fs.SubTreeFileSystem(str(tmp_path / "runs"), pyarrow.fs.LocalFileSystem())
    settings = {"name": "r", "storage_path": "in", "storage_filesystem": filesystem}
    for epochs in (1, 2):
        fit(trainer(**settings, epochs=epochs, loggers=LOGGERS))
    [run] = offline_runs(tmp_path)
    assert run.info.project == "filed"
    assert_copy_of(run.rows, tmp_path / "runs/in/r")


def test_lost_metrics_actor_and_the_drivers_environment(trainer, pool, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", "relative")
    monkeypatch.setenv("WANDB_PROJECT", "from-driver")
    folder = Path.cwd() / "relative"

    def kill_the_actor(context):
        if context.rank == 0:
            helpers.wait_until(lambda: list(folder.rglob("*.wandb")))
            [client] = [p for p in client_processes() if "client_process" in str(p.cmdline())]
            client.parent().kill()

    callbacks = [helpers.At(5, kill_the_actor)]
    result = fit(trainer(workers=2, epochs=4, loggers=LOGGERS, callbacks=callbacks))
    [run] = offline_runs(folder)
    assert run.info.project == "from-driver"
    assert len(points(run.rows, "step/loss")) == 12
    assert_copy_of(run.rows, result.path)


def test_sweep_has_a_run_for_each_trial_also_if_it_is_killed(trainer, cluster, tmp_path):
    def build(config):
        def step(model, batch):
            if config["dies"] and rt.context().step == 5:
                psutil.Process().kill()
            return helpers.mse(model, batch)

        return helpers.learner(step=step), helpers.loader(), helpers.loader()

    configured = trainer(name="s", epochs=2, loggers=[*LOGGERS, rt.CSV(1)])
    configured.sweep(build, {"dies": tune.grid_search([False, True])})
    statuses = {}
    for trial in (tmp_path / "runs/s").glob("trial-*"):
        [run] = offline_runs(trial)
        assert (run.info.run_group, run.info.display_name) == ("s", trial.name)
        assert_copy_of(run.rows, trial)
        lines = (trial / "metrics.csv").read_text().splitlines()
        assert len(lines) == 1 + rt.open_run(trial).steps().num_rows
        statuses[run.config["dies"]] = run.summary["raytrainer/status"]
    assert statuses == {False: "completed", True: "crashed"}
