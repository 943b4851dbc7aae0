"""Tests when a run validates, saves and stops, and which checkpoints it keeps."""

import math
import threading
import time

import helpers
import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.utils.data import DataLoader

import raytrainer as rt


def fit_scripted(trainer, losses, **settings):
    """Fit one epoch for each of `losses`, which are its validation losses."""
    learner = helpers.learner(valid_step=helpers.scripted(losses))
    return trainer(epochs=len(losses), **settings).fit(learner, helpers.loader(), helpers.loader(2))


def checkpoints_kept(result, field="step"):
    """Return the step, or another field, of each checkpoint that the run has kept."""
    return [getattr(checkpoint, field) for checkpoint in rt.open_run(result.path).checkpoints]


def test_one_worker_stops_all_after_the_step(trainer, tmp_path):
    notes = helpers.Notes(tmp_path / "notes")

    def step(model, batch):
        context = rt.context()
        notes.add(context.step, context.rank)
        if (context.step, context.rank) == (3, 1):
            context.stop("enough")
        return helpers.mse(model, batch)

    result = trainer(workers=2).fit(helpers.learner(step=step), helpers.loader(20, 2))
    assert (result.status, result.reason, result.steps) == ("interrupted", "enough", 3)
    assert sorted(notes.rows()) == [(step, rank) for step in (1, 2, 3) for rank in (0, 1)]
    assert checkpoints_kept(result) == [3]
    helpers.assert_close(result.model, helpers.plain_loop(list(helpers.loader(20, 2))[:3]))


@pytest.mark.parametrize("workers", [0, 2])
def test_interrupter_stops_the_run_from_another_thread(trainer, tmp_path, workers):
    began = tmp_path / "began"
    run_trainer = trainer(
        workers=workers, epochs=10**9, callbacks=[helpers.At(2, lambda _: began.touch())]
    )
    threading.Thread(
        target=lambda: helpers.wait_until(began.exists) and run_trainer.interrupter.stop("bye")
    ).start()
    result = run_trainer.fit(helpers.learner(), helpers.loader())
    assert (result.status, result.reason) == ("interrupted", "bye")
    assert checkpoints_kept(result)[-1] == result.steps


def test_interrupter_can_fail_the_run(trainer, tmp_path):
    interrupter, error = rt.Interrupter(), OSError("no disk")
    callbacks = [helpers.At(2, lambda _: interrupter.fail(error))]
    with pytest.raises(rt.TrainingError) as raised:
        trainer(name="r", epochs=9, interrupter=interrupter, callbacks=callbacks).fit(
            helpers.learner(), helpers.loader()
        )
    assert raised.value.__cause__ is error
    assert rt.open_run(tmp_path / "runs/r").status == "failed"


def test_max_seconds_interrupts_the_run(trainer):
    result = trainer(max_seconds=0.2).fit(helpers.learner(), helpers.loader())
    assert (result.status, result.reason) == ("interrupted", "max_seconds=0.2")
    assert checkpoints_kept(result)[-1] == result.steps


def test_worker_exception_reaches_the_caller_and_the_last_step_is_saved(trainer, tmp_path):
    class Damaged(helpers.Noisy):
        def __getitem__(self, index):
            if index == 11:
                raise ValueError("sample 11 is damaged")
            return self.clean[index]

    with pytest.raises(rt.TrainingError) as raised:
        trainer(name="r", workers=2).fit(helpers.learner(), DataLoader(Damaged(20), 4))
    cause = raised.value.__cause__
    assert (raised.value.rank, raised.value.step, type(cause)) == (1, 3, ValueError)
    assert "__getitem__" in str(cause.__cause__)
    run = rt.open_run(tmp_path / "runs/r")
    assert (run.status, run.checkpoints[-1].step) == ("failed", 2)
    saved = rt.load_weights(helpers.linear(), run.path)
    helpers.assert_close(saved, helpers.plain_loop(list(helpers.loader(20, 4))[:2]))


@pytest.mark.parametrize(
    ("losses", "rule", "epochs", "best"),
    [
        ([0.75, 0.4, 2.0, 1.5, 0.1], {}, 4, 2),
        ([1.0] * 6, {}, 3, 1),
        ([1.0, math.nan, math.nan, 0.1], {}, 3, 1),
        ([1.0] * 6, {"warmup": 3}, 4, 1),
        ([1.0, 0.95, 0.92, 0.1], {"min_delta": 0.1}, 3, 3),
    ],
)
def test_early_stopping_follows_patience_warmup_and_min_delta(trainer, losses, rule, epochs, best):
    result = fit_scripted(trainer, losses, early_stopping=rt.EarlyStopping(patience=2, **rule))
    assert (result.status, result.epochs, result.best_epoch) == ("early_stopped", epochs, best)


def test_early_stopping_accepts_a_function(trainer):
    def good_enough(history):
        return "good enough" if history[-1]["valid/loss"] < 0.5 else None

    result = fit_scripted(trainer, [0.9, 0.4, 0.1], workers=2, early_stopping=good_enough)
    assert (result.status, result.reason, result.epochs) == ("early_stopped", "good enough", 2)


def test_last_two_and_best_checkpoints_are_kept_by_default(trainer):
    losses = [0.5, 0.3, 0.4, 0.6, 0.7, 0.3, 0.8, 0.9]
    after = [
        checkpoints_kept(fit_scripted(trainer, losses[:n], name="r"), "epoch") for n in range(1, 9)
    ]
    assert after[:5] == [[1], [1, 2], [2, 3], [2, 3, 4], [2, 4, 5]]
    assert after[7] == [2, 7, 8]  # The earlier epoch wins a tie.


def test_retention_rules_combine_with_a_custom_one(trainer):
    rules = (rt.KeepBest(mode="max", n=2), lambda saved: [c for c in saved if c.epoch == 1])
    result = fit_scripted(trainer, [1, 5, 2, 4, 3, 0], checkpoints=rt.Checkpoints(keep=rules))
    assert checkpoints_kept(result, "epoch") == [1, 2, 4, 6]


def test_monitor_decides_the_best_checkpoint_and_early_stopping(trainer):
    class Score(tm.MeanMetric):
        higher_is_better = True

    scores = [1.0, 3.0, 2.0, 2.0, 9.0]
    learner = helpers.learner(valid_step=lambda *_: rt.Output(preds=scores[rt.context().epoch - 1]))
    result = trainer(
        epochs=5,
        metrics={"valid/score": Score()},
        monitor="valid/score",
        early_stopping=rt.EarlyStopping(patience=2),
    ).fit(learner, helpers.loader(), helpers.loader())
    assert (result.epochs, result.best_epoch) == (4, 2)
    best = rt.load_weights(helpers.linear(), result.best_checkpoint)
    helpers.assert_close(best, helpers.plain_loop(helpers.loader(), epochs=2))


@pytest.mark.parametrize(
    "settings",
    [
        {"early_stopping": rt.EarlyStopping("valid/acc", mode="max", patience=1)},
        {"checkpoints": rt.Checkpoints(keep=[rt.KeepBest("valid/acc", "max")])},
        {"monitor": "accuracy", "mode": "max"},
    ],
)
def test_unknown_monitor_is_refused_with_the_available_metrics(trainer, settings):
    with pytest.raises(rt.ConfigError, match=r"nothing produces.*train/loss, valid/loss"):
        fit_scripted(trainer, [1, 2, 3], **settings)


def test_no_checkpoint_is_best_without_validation(trainer):
    result = trainer(epochs=4).fit(helpers.learner(), helpers.loader())
    assert checkpoints_kept(result, "epoch") == [3, 4]
    assert (result.best_epoch, result.best_checkpoint) == (None, None)


def test_validating_and_saving_by_steps(trainer):
    checkpoints = rt.Checkpoints(every=rt.Every(steps=2), keep=[list])
    result = trainer(max_steps=7, validate_every=rt.Every(steps=5), checkpoints=checkpoints).fit(
        helpers.learner(), helpers.loader(), helpers.loader()
    )
    assert [row["step"] for row in result.history if "valid/loss" in row] == [5, 7]
    assert checkpoints_kept(result) == [2, 4, 5, 6, 7]  # Step 5 is a new best.


def test_validating_and_saving_by_seconds(trainer):
    often = rt.Every(seconds=0.05)
    result = trainer(
        workers=2,
        validate_every=often,
        checkpoints=rt.Checkpoints(every=often, keep=[list]),
        callbacks=[helpers.At(2, lambda _: time.sleep(0.1))],
    ).fit(
        helpers.learner(valid_step=helpers.scripted([1])), helpers.loader(20, 2), helpers.loader()
    )
    # If the first step was slow too, both were due after the second, which restarted the clock.
    assert {2, 3} & {row["step"] for row in result.history if "valid/loss" in row}
    assert {2, 3} & set(checkpoints_kept(result))


def test_run_without_checkpoints_still_returns_its_model(trainer):
    result = trainer(workers=2, checkpoints=None).fit(helpers.learner(), helpers.loader())
    assert (result.checkpoint, checkpoints_kept(result)) == (None, [])
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))


def test_checkpoint_can_hold_only_the_trainable_weights(trainer):
    from safetensors.torch import load_file

    def model():
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))

    for epochs in (1, 2):
        result = trainer(
            name="r", epochs=epochs, checkpoints=rt.Checkpoints(weights="trainable")
        ).fit(helpers.learner(model=model), helpers.loader())
    assert set(load_file(f"{result.checkpoint_path}/model.safetensors")) == {"1.weight", "1.bias"}
    torch.manual_seed(0)
    loaded = rt.load_weights(model(), result.checkpoint)
    helpers.assert_close(loaded, helpers.plain_loop(helpers.loader(), model=model, epochs=2))


def test_callbacks_and_loggers_are_called_in_order(trainer):
    calls, events, logged = [], helpers.Events(), helpers.Events()

    class RecordingCallback(rt.Callback):
        def __getattribute__(self, name):
            if name.startswith("on_"):
                return lambda context: calls.append((name, context.epoch, context.step))
            return super().__getattribute__(name)

    trainer(callbacks=[RecordingCallback()], progress=events, loggers=[logged]).fit(
        helpers.learner(), helpers.loader(16), helpers.loader()
    )
    assert calls == [
        ("on_start", 1, 0),
        ("on_epoch_start", 1, 0),
        ("on_before_update", 1, 1),
        ("on_step_end", 1, 1),
        ("on_before_update", 1, 2),
        ("on_step_end", 1, 2),
        ("on_validation_start", 1, 2),
        ("on_validation_end", 1, 2),
        ("on_epoch_end", 1, 2),
        ("on_end", 1, 2),
    ]
    expected = [rt.RunStarted, *[rt.SplitStarted, rt.SplitEnded] * 2]
    expected += [rt.EpochEnded, *[rt.CheckpointSaved] * 2, rt.RunEnded]  # `on_end` is saved too.
    for received in (events, logged):
        assert [type(event) for event in received if type(event) in expected] == expected
        assert [s.step for event in received.of(rt.StepsDone) for s in event.steps] == [1, 2]


def test_broken_logger_does_not_fail_the_run(trainer, capsys, caplog):
    class Broken(helpers.Events):
        def handle(self, events):
            raise OSError("no route")

    assert (
        trainer(loggers=[Broken()]).fit(helpers.learner(), helpers.loader()).status == "completed"
    )
    assert "Broken raised OSError: no route" in capsys.readouterr().err + caplog.text
