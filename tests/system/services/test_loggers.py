"""MLflow, in a file and as a real server; TensorBoard; and the run's own log."""

import logging
import math
import os
import signal
import threading
import uuid
from pathlib import Path

import helpers
import mlflow
import mlflow_queries
import pytest
import torch
from mlflow_queries import logger, only_run, points, stored_losses
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrainer as rt


def test_by_default_a_file_beside_the_runs_gets_it_all_and_the_best_model(trainer, tmp_path):
    own = trainer(workers=2, epochs=4, loggers=[rt.MLflow(log_model=True)], params={"a": {"b": 1}})
    learner = helpers.learner(valid_step=helpers.scripted([0.5, 0.1, 0.7, 0.9]))
    result = own.fit(learner, helpers.loader(), helpers.loader(2))
    settings = rt.MLflow(f"sqlite:///{tmp_path}/runs/mlflow.db")
    run = only_run(settings)
    assert (run.info.run_id, run.info.status) == (result.mlflow_run_id, "FINISHED")
    assert points(settings, "valid/loss") == [(3, 0.5), (6, 0.1), (9, 0.7), (12, 0.9)]
    assert points(settings, "step/loss") == stored_losses(result.path)[9:10]
    assert {"a.b": "1", "epochs": "4", "batch_size": "8"}.items() <= run.data.params.items()
    assert run.data.tags["version.raytrainer"] == rt.__version__
    assert "valid/loss" in run.data.tags["mlflow.note.content"]
    assert run.data.metrics["system/memory_mb"] > 0
    mlflow.set_tracking_uri(settings.tracking_uri)
    try:
        model = mlflow.pytorch.load_model(f"runs:/{run.info.run_id}/model")
    finally:
        mlflow.set_tracking_uri(None)
    helpers.assert_close(model, helpers.plain_loop(helpers.loader(), epochs=2))


def test_training_goes_on_through_an_outage_and_each_point_arrives_once(trainer, mlflow_server):
    settings, warned = logger(mlflow_server), threading.Event()

    class Warnings(helpers.Events):
        def handle(self, events):
            if any("MLflow failed" in getattr(event, "text", "") for event in events):
                warned.set()

    def fail(context):
        client = mlflow.MlflowClient(mlflow_server.uri)
        helpers.wait_until(lambda: client.search_runs([*ids(client)], "metrics.`step/loss` > 0"))
        mlflow_server.stop()

    def ids(client):
        found = client.search_experiments(filter_string=f"name = '{settings.experiment}'")
        return (experiment.experiment_id for experiment in found)

    def recover(context):
        helpers.wait_until(warned.is_set)
        mlflow_server.start()

    callbacks = [helpers.At(4, fail), helpers.At(8, recover)]
    own = trainer(loggers=[settings], callbacks=callbacks, progress=Warnings())
    result = own.fit(helpers.learner(), helpers.loader(24, 2))
    assert points(settings, "step/loss") == stored_losses(result.path)
    assert (result.steps, only_run(settings).info.status) == (12, "FINISHED")


def test_a_frozen_server_holds_nothing_up_and_sync_sends_the_rest(trainer, mlflow_server, caplog):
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


def test_a_killed_run_stays_one_run_with_each_steps_first_value(trainer, tmp_path, mlflow_server):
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


def test_a_validation_that_is_sent_and_then_done_again_arrives_once(
    trainer, tmp_path, mlflow_server
):
    settings = logger(mlflow_server)
    process = helpers.python(
        KILLED_AFTER_SENDING, mlflow_server.uri, settings.experiment, cwd=tmp_path
    )
    process.communicate(timeout=helpers.PATIENCE_SECONDS)
    assert (process.returncode, points(settings, "valid/loss")) == (-signal.SIGKILL, [(2, 0.5)])
    own = trainer(name="r", validate_every=rt.Every(steps=2), loggers=[settings])
    own.fit(
        helpers.learner(valid_step=helpers.scripted([0.25])), helpers.loader(), helpers.loader(2)
    )
    assert points(settings, "valid/loss") == [(2, 0.5), (3, 0.25)]


def test_odd_names_and_nan_harm_no_other_metric(trainer, mlflow_server):
    settings = logger(mlflow_server)
    values = {"acc@5": 1.0, "acc#5": 2.0, "loss(x)": 3.0, "../up": 4.0, "nan": math.nan, "ok": 5.0}
    metrics = {name: lambda output, value=value: value for name, value in values.items()}
    trainer(loggers=[settings], metrics=metrics).fit(helpers.learner(), helpers.loader())
    logged = only_run(settings).data.metrics
    assert math.isnan(logged.pop("train/nan"))
    own = [v for name, v in logged.items() if name.startswith("train/") and name != "train/loss"]
    assert (sorted(own), logged["train/ok"]) == ([1, 2, 3, 4, 5], 5)


def test_the_status_is_true_and_no_password_is_kept(trainer, tmp_path, mlflow_server, capsys):
    uri = mlflow_server.uri.replace("://", "://me:hunter2@")
    settings = rt.MLflow(uri, experiment=uuid.uuid4().hex, tags={"source": uri})

    def fail(context):
        raise OSError(f"cannot reach {uri}")

    own = trainer(loggers=[settings], params={"from": "https://host/data?token=hunter2"})
    own.callbacks, own.progress = [helpers.At(2, fail)], "plain"
    with pytest.raises(rt.TrainingError):
        own.fit(helpers.learner(), helpers.loader())
    run = only_run(settings)
    assert run.info.status == "FAILED"
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert b"cannot reach http://127.0.0.1" in b"".join(files)
    assert "hunter2" not in str([files, run.to_dictionary(), capsys.readouterr()])


def test_tensorboard_reads_each_point_once_across_a_resume(trainer):
    for epochs in (1, 2):
        own = trainer(name="r", epochs=epochs, loggers=[rt.TensorBoard(every_steps=1)])
        result = own.fit(helpers.learner(), helpers.loader(), helpers.loader())
    reader = EventAccumulator(os.path.join(result.path, "tensorboard")).Reload()
    read = [(point.step, point.value) for point in reader.Scalars("step/loss")]
    assert read == [pytest.approx(point) for point in stored_losses(result.path)]
    assert [point.step for point in reader.Scalars("valid/loss")] == [3, 6]


def test_the_log_has_every_rank_and_the_users_logging_is_left_alone(trainer, tmp_path, capsys):
    def speak(context):
        logging.getLogger("mine").warning("warned by %d", context.rank)
        print("printed by all")

    root = logging.getLogger()
    before = root.level, list(root.handlers)
    trainer(name="r", workers=2, callbacks=[helpers.At(1, speak)]).fit(
        helpers.learner(), helpers.loader()
    )
    log = (tmp_path / "runs/r/experiment.log").read_text()
    assert all(f"[rank {rank}] WARNING warned by {rank}" in log for rank in (0, 1))
    assert "[driver] INFO Run ended as completed" in log
    assert capsys.readouterr().out == "printed by all\n"
    assert (root.level, root.handlers) == before


def test_a_resumed_run_is_running_again_and_gets_its_new_summary(trainer, mlflow_server):
    settings = logger(mlflow_server)

    def see_it_running(context):
        helpers.wait_until(lambda: only_run(settings).info.status == "RUNNING")

    for epochs, callbacks in ((1, []), (2, []), (3, [helpers.At(7, see_it_running)])):
        own = trainer(name="r", workers=1, epochs=epochs, loggers=[settings], callbacks=callbacks)
        own.fit(helpers.learner(), helpers.loader())
        run = only_run(settings)
        assert run.info.status == "FINISHED"
        assert f"after {3 * epochs} steps" in run.data.tags["mlflow.note.content"]


def test_curves_pictures_and_texts_reach_both_loggers_once(trainer, mlflow_server, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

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
        own = trainer(name="r", epochs=epochs, loggers=[settings, rt.TensorBoard(every_steps=3)])
        result = own.fit(helpers.learner(step=step), helpers.loader())
    assert mlflow_queries.points(settings, "step/reward") == [(n, n) for n in (3, 6, 9, 12)]
    assert mlflow_queries.points(settings, "step/seldom") == [(5, 5), (9, 9)]
    row = rt.open_run(result.path).steps().to_pylist()[2]
    rate = pytest.approx(row["samples_per_second"] * 100 / 6)
    assert mlflow_queries.points(settings, "step/weight_per_second")[0] == (3, rate)
    assert mlflow_queries.only_run(settings).data.params["optimizer.momentum"] == "0.9"
    client = mlflow.MlflowClient(mlflow_server.uri)
    stored = Path(client.download_artifacts(result.mlflow_run_id, "", str(tmp_path)))
    names = [path.name.split("+")[:3] for path in sorted(stored.glob("images/*.png"))]
    assert [(key[:4], int(n)) for key, _, n in names] == [
        (k, n) for k in ("grid", "spre") for n in (11, 2)
    ]
    assert [path.read_text() for path in stored.glob("texts/**/*.txt")] == ["# <b>text</b>"] * 2

    board = EventAccumulator(f"{result.path}/tensorboard", {"histograms": 0}).Reload()
    assert [each.step for each in board.Scalars("step/reward")] == [3, 6, 9, 12]
    assert [(each.step, each.width) for each in board.Images("grid@é")] == [(2, 6), (11, 6)]
    assert [each.histogram_value.num for each in board.Histograms("spread")] == [3, 3]
    assert board.Tensors("../note")[0].tensor_proto.string_val == [b"    # <b>text</b>"]


def test_a_thin_image_outlasts_an_outage_of_the_artifacts_store(trainer, tmp_path, monkeypatch):
    from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

    class EndpointError(Exception):
        """Like boto3's errors, it is neither an OSError nor MLflow's own."""

    upload, failures = LocalArtifactRepository.log_artifact, [EndpointError("no connection")]

    def failing(*args, **options):
        if failures:
            raise failures.pop()
        return upload(*args, **options)

    def step(model, batch):
        rt.context().log("strip", rt.Image(torch.rand(1, 600)))
        return helpers.mse(model, batch)

    monkeypatch.setattr(LocalArtifactRepository, "log_artifact", failing)
    trainer(loggers=[rt.MLflow()]).fit(helpers.learner(step=step), helpers.loader())
    for kind in ("png", "webp"):
        found = tmp_path.glob(f"runs/mlruns/**/images/*.{kind}")
        assert {path.name.split("+")[2] for path in found} == {"1", "2", "3"}
    assert not failures
