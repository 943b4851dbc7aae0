"""Tests that each value reaches a real MLflow server once, across outages, kills and resumes.

The oracle is the run's own steps table.
"""

import math
import signal
import threading
import uuid
from pathlib import Path

import helpers
import mlflow
import pytest
import torch
from mlflow_queries import logger, only_run, points, stored_losses
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrainer as rt


def test_training_survives_an_outage_and_each_point_arrives_once(trainer, mlflow_server):
    settings, warned = logger(mlflow_server), threading.Event()

    class Warnings(helpers.Events):
        def handle(self, events):
            if any("MLflow failed" in getattr(event, "text", "") for event in events):
                warned.set()

    def fail(context):
        client = mlflow.MlflowClient(mlflow_server.uri)
        helpers.wait_until(
            lambda: client.search_runs([*experiment_ids(client)], "metrics.`step/loss` > 0")
        )
        mlflow_server.stop()

    def experiment_ids(client):
        experiments = client.search_experiments(filter_string=f"name = '{settings.experiment}'")
        return (experiment.experiment_id for experiment in experiments)

    def recover(context):
        helpers.wait_until(warned.is_set)
        mlflow_server.start()

    callbacks = [helpers.At(4, fail), helpers.At(8, recover)]
    configured = trainer(loggers=[settings], callbacks=callbacks, progress=Warnings())
    result = configured.fit(helpers.learner(), helpers.loader(24, 2))
    assert points(settings, "step/loss") == stored_losses(result.path)
    assert (result.steps, only_run(settings).info.status) == (12, "FINISHED")


def test_frozen_server_does_not_block_training_and_sync_sends_the_rest(
    trainer, mlflow_server, caplog
):
    settings = logger(mlflow_server)
    with mlflow_server.frozen():
        result = trainer(workers=1, loggers=[settings]).fit(helpers.learner(), helpers.loader())
    assert result.status == "completed"
    assert "raytrainer sync" in caplog.text
    assert helpers.cli("sync", result.path).returncode == 0
    assert points(settings, "step/loss") == stored_losses(result.path)
    assert only_run(settings).info.status == "FINISHED"


KILLED_AT_7 = """
    import os, signal, sys, helpers, raytrainer as rt

    def die(context):
        helpers.wait_until(lambda: len(rt.open_run("runs/r").steps()) == 7)
        helpers.wait_until(lambda: rt.open_run("runs/r").checkpoints)
        os.kill(os.getpid(), signal.SIGKILL)

    rt.Trainer(
        name="r", workers=0, callbacks=[helpers.At(7, die)],
        checkpoints=rt.Checkpoints(every=rt.Every(steps=4)),
        loggers=[rt.MLflow(sys.argv[1], experiment=sys.argv[2], every_steps=1)],
    ).fit(helpers.learner(), helpers.loader(20, 2))
"""


@pytest.mark.usefixtures("forked_scripts")
def test_killed_run_resumes_the_same_mlflow_run_and_keeps_first_values(
    trainer, tmp_path, mlflow_server
):
    settings = logger(mlflow_server)
    with helpers.python(
        KILLED_AT_7, mlflow_server.uri, settings.experiment, cwd=tmp_path
    ) as process:
        assert process.wait() == -signal.SIGKILL, process.stdout.read()
    run = rt.open_run(tmp_path / "runs/r")
    first = stored_losses(run.path)
    assert (run.status, run.checkpoints[-1].step) == ("crashed", 4)
    learner = helpers.learner(step=lambda model, batch: helpers.mse(model, batch).loss + 100)
    trainer(name="r", loggers=[settings], if_exists="resume").fit(learner, helpers.loader(20, 2))
    sent = points(settings, "step/loss")
    assert (len(sent), sent[:7], only_run(settings).info.status) == (10, first, "FINISHED")
    assert all(value > 100 for _, value in sent[7:])


KILLED_AFTER_SENDING = """
    import os, signal, sys, threading, helpers, mlflow, raytrainer as rt

    log_batch = mlflow.MlflowClient.log_batch

    def log_and_die(client, run_id, metrics=(), **options):
        log_batch(client, run_id, metrics, **options)
        if any(metric.key == "valid/loss" for metric in metrics):
            os.kill(os.getpid(), signal.SIGKILL)

    mlflow.MlflowClient.log_batch = log_and_die
    rt.Trainer(
        name="r", workers=0, validate_every=rt.Every(steps=2), checkpoints=None,
        callbacks=[helpers.At(3, lambda _: threading.Event().wait())],
        loggers=[rt.MLflow(sys.argv[1], experiment=sys.argv[2])],
    ).fit(helpers.learner(valid_step=helpers.scripted([0.5])), helpers.loader(), helpers.loader(2))
"""


@pytest.mark.usefixtures("forked_scripts")
def test_validation_repeated_after_a_kill_arrives_once(trainer, tmp_path, mlflow_server):
    settings = logger(mlflow_server)
    process = helpers.python(
        KILLED_AFTER_SENDING, mlflow_server.uri, settings.experiment, cwd=tmp_path
    )
    process.communicate(timeout=helpers.PATIENCE_SECONDS)
    assert (process.returncode, points(settings, "valid/loss")) == (-signal.SIGKILL, [(2, 0.5)])
    configured = trainer(name="r", validate_every=rt.Every(steps=2), loggers=[settings])
    configured.fit(
        helpers.learner(valid_step=helpers.scripted([0.25])), helpers.loader(), helpers.loader(2)
    )
    assert points(settings, "valid/loss") == [(2, 0.5), (3, 0.25)]


def test_invalid_names_and_nan_do_not_affect_other_metrics(trainer, mlflow_server):
    settings = logger(mlflow_server)
    values = {"acc@5": 1.0, "acc#5": 2.0, "loss(x)": 3.0, "../up": 4.0, "nan": math.nan, "ok": 5.0}
    metrics = {name: lambda output, value=value: value for name, value in values.items()}
    trainer(loggers=[settings], metrics=metrics).fit(helpers.learner(), helpers.loader())
    logged = only_run(settings).data.metrics
    assert math.isnan(logged.pop("train/nan"))
    received = [
        v for name, v in logged.items() if name.startswith("train/") and name != "train/loss"
    ]
    assert (sorted(received), logged["train/ok"]) == ([1, 2, 3, 4, 5], 5)


def test_failed_status_is_logged_and_no_password_is_stored(
    trainer, tmp_path, mlflow_server, capsys
):
    uri = mlflow_server.uri.replace("://", "://me:hunter2@")
    settings = rt.MLflow(uri, experiment=uuid.uuid4().hex, tags={"source": uri})

    def fail(context):
        raise OSError(f"cannot reach {uri}")

    configured = trainer(loggers=[settings], params={"from": "https://host/data?token=hunter2"})
    configured.callbacks, configured.progress = [helpers.At(2, fail)], "plain"
    with pytest.raises(rt.TrainingError):
        configured.fit(helpers.learner(), helpers.loader())
    run = only_run(settings)
    assert run.info.status == "FAILED"
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert b"cannot reach http://127.0.0.1" in b"".join(files)
    assert "hunter2" not in str([files, run.to_dictionary(), capsys.readouterr()])


def test_resumed_run_is_marked_running_and_gets_a_new_summary(trainer, mlflow_server):
    settings = logger(mlflow_server)

    def wait_until_running(context):
        helpers.wait_until(lambda: only_run(settings).info.status == "RUNNING")

    for epochs, callbacks in ((1, []), (2, []), (3, [helpers.At(7, wait_until_running)])):
        configured = trainer(
            name="r", workers=1, epochs=epochs, loggers=[settings], callbacks=callbacks
        )
        configured.fit(helpers.learner(), helpers.loader())
        run = only_run(settings)
        assert run.info.status == "FINISHED"
        assert f"after {3 * epochs} steps" in run.data.tags["mlflow.note.content"]


def test_scalars_images_and_texts_reach_mlflow_and_tensorboard_once(
    trainer, mlflow_server, tmp_path
):
    def step(model, batch):
        context = rt.context()
        context.log("reward", context.step)
        if context.step % 4 == 1:
            context.log("seldom", context.step)
        if context.step in (2, 11):
            context.log("grid@é", rt.Image(torch.rand(3, 5, 6)))
            context.log("spread", rt.Histogram(torch.tensor([0, 1, 1, torch.inf])))
            context.log("../note", "# <b>text</b>")
        return rt.Output(helpers.mse(model, batch).loss, weight=100)

    settings = rt.MLflow(mlflow_server.uri, experiment=tmp_path.name, every_steps=3)
    for epochs in (2, 4):
        configured = trainer(
            name="r", epochs=epochs, loggers=[settings, rt.TensorBoard(every_steps=3)]
        )
        result = configured.fit(helpers.learner(step=step), helpers.loader())
    assert points(settings, "step/reward") == [(n, n) for n in (3, 6, 9, 12)]
    assert points(settings, "step/seldom") == [(5, 5), (9, 9)]
    row = rt.open_run(result.path).steps().to_pylist()[2]
    rate = pytest.approx(row["samples_per_second"] * 100 / 6)
    assert points(settings, "step/weight_per_second")[0] == (3, rate)
    assert only_run(settings).data.params["optimizer.momentum"] == "0.9"
    client = mlflow.MlflowClient(mlflow_server.uri)
    stored = Path(client.download_artifacts(result.mlflow_run_id, "", str(tmp_path)))
    names = [path.name.split("+")[:3] for path in sorted(stored.glob("images/*.png"))]
    assert [(key[:4], int(n)) for key, _, n in names] == [
        (k, n) for k in ("grid", "spre") for n in (11, 2)
    ]
    assert [path.read_text() for path in stored.glob("texts/**/*.txt")] == ["# <b>text</b>"] * 2

    tensorboard = EventAccumulator(f"{result.path}/tensorboard", {"histograms": 0}).Reload()
    assert [event.step for event in tensorboard.Scalars("step/reward")] == [3, 6, 9, 12]
    assert [(event.step, event.width) for event in tensorboard.Images("grid@é")] == [
        (2, 6),
        (11, 6),
    ]
    assert [event.histogram_value.num for event in tensorboard.Histograms("spread")] == [3, 3]
    assert tensorboard.Tensors("../note")[0].tensor_proto.string_val == [b"    # <b>text</b>"]
