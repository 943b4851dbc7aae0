"""Tests that a run which trains or measures nothing is refused, and one that pauses is not."""

import helpers
import pytest
import scenarios
import torch
from torch import nn

import raytrainer as rt

GLOBAL_MODEL = helpers.linear()


def two_heads():
    return nn.ModuleDict({"used": helpers.linear(), "idle": helpers.linear()})


def step_on(name):
    """Return a step that uses one head."""
    return lambda model, batch: helpers.mse(model[name], batch)


def optimizer_for(name):
    """Return an optimizer factory for one head."""
    return lambda model: helpers.sgd(model[name])


@pytest.mark.parametrize("workers", [0, 2])
def test_step_on_a_global_model_is_refused_in_the_first_step(trainer, tmp_path, workers):
    learner = helpers.learner(step=lambda model, batch: helpers.mse(GLOBAL_MODEL, batch))
    with pytest.raises(rt.ConfigError, match="not with a global one"):
        trainer(name="r", workers=workers, epochs=9).fit(learner, helpers.loader())
    run = rt.open_run(tmp_path / "runs/r")
    assert (run.status, len(run.steps())) == ("failed", 1)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            {"step": step_on("used"), "optimizer": optimizer_for("idle")},
            "none of the optimizer's parameters",
        ),
        (
            {"step": step_on("used"), "optimizer": lambda _: helpers.sgd(GLOBAL_MODEL)},
            "not a parameter of the",
        ),
        ({"step": lambda model, batch: None}, "returns its loss"),
        ({"step": lambda *args: rt.Output(step_on("used")(*args).loss, weight=0)}, "left out"),
        ({"step": lambda *args: step_on("used")(*args).loss * torch.nan}, "finite loss"),
        (
            {"step": lambda *args: (step_on("used")(*args).loss * 0).sqrt()},
            "finite loss and gradient",
        ),
        (
            {
                "step": None,
                "optimizer": None,
                "phases": [
                    rt.Phase(name, step_on("used"), optimizer_for(name))
                    for name in ("used", "idle")
                ],
            },
            "The phase 'idle' gives none",
        ),
    ],
)
def test_run_that_trains_nothing_does_not_complete(trainer, parts, message):
    for _ in range(2):  # The second call resumes the run at its end.
        with pytest.raises(rt.ConfigError, match=message):
            trainer(name="r").fit(helpers.learner(model=two_heads, **parts), helpers.loader())


def test_run_that_trains_nothing_does_not_stop_early(trainer):
    learner = helpers.learner(
        model=two_heads, step=step_on("used"), optimizer=optimizer_for("idle")
    )
    run_trainer = trainer(epochs=9, early_stopping=lambda history: "no better")
    with pytest.raises(rt.ConfigError, match="none of the optimizer's parameters"):
        run_trainer.fit(learner, helpers.loader(), helpers.loader())


@pytest.mark.parametrize("only", [1, 6])
def test_step_may_have_a_gradient_only_sometimes(trainer, only):
    def step(model, batch):
        return step_on("used" if rt.context().step == only else "idle")(model, batch)

    learner = helpers.learner(model=two_heads, step=step, optimizer=optimizer_for("used"))
    result = scenarios.resumed(trainer, learner, helpers.loader(), stop=4, epochs=2)
    assert (result.status, result.warnings) == ("completed", [])


def returns_nothing(model, batch):
    """Compute a loss, and forget to return it."""
    helpers.mse(model, batch)


@pytest.mark.parametrize(
    ("valid_step", "steps"), [(returns_nothing, 3), (lambda *args: returns_nothing(*args), 6)]
)
def test_validation_that_measures_nothing_is_refused(trainer, tmp_path, valid_step, steps):
    learner = helpers.learner(valid_step=valid_step)
    with pytest.raises(rt.ConfigError, match="valid_step returns no loss"):
        trainer(name="r", epochs=2).fit(learner, helpers.loader(), helpers.loader())
    assert len(rt.open_run(tmp_path / "runs/r").steps()) == steps
    with pytest.raises(rt.ConfigError, match="valid_step returns no loss"):
        trainer(name="r").evaluate(learner, {"test": helpers.loader()})


class Scoring(rt.Callback):
    def on_validation_end(self, context):
        if context.epoch == 2:
            context.log("bleu", 1)


@pytest.mark.parametrize(
    ("valid_step", "callbacks"),
    [
        (lambda *args: helpers.mse(*args) if rt.context().epoch == 2 else None, []),
        (lambda *args: rt.context().log("sample", "a text"), []),
        (returns_nothing, [Scoring()]),
    ],
)
def test_validation_may_measure_late_or_by_logging(trainer, valid_step, callbacks):
    run_trainer = trainer(epochs=2, callbacks=callbacks)
    learner = helpers.learner(valid_step=valid_step)
    assert run_trainer.fit(learner, helpers.loader(), helpers.loader()).epochs == 2


def test_validation_may_only_log_its_values(trainer):
    learner = helpers.learner(
        valid_step=lambda *args: rt.context().log("mse", helpers.mse(*args).loss)
    )
    result = trainer(monitor="valid/mse", mode="min").fit(
        learner, helpers.loader(), helpers.loader()
    )
    expected = helpers.mse(result.model, helpers.regression().tensors).loss.item()
    assert result.metrics["valid/mse"] == pytest.approx(expected, rel=1e-5)
