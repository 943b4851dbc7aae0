"""A run that would train or measure nothing is refused, and one that only pauses is not."""

import helpers
import pytest
import scenarios
import torch
from torch import nn

import raytrainer as rt

OTHER = helpers.linear()


def two_heads():
    return nn.ModuleDict({"used": helpers.linear(), "idle": helpers.linear()})


def on(name):
    return lambda model, batch: helpers.mse(model[name], batch)


def over(name):
    return lambda model: helpers.sgd(model[name])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_on_a_global_model_is_refused_in_its_first_step(trainer, tmp_path, workers):
    learner = helpers.learner(step=lambda model, batch: helpers.mse(OTHER, batch))
    with pytest.raises(rt.ConfigError, match="not with a global one"):
        trainer(name="r", workers=workers, epochs=9).fit(learner, helpers.loader())
    run = rt.open_run(tmp_path / "runs/r")
    assert (run.status, len(run.steps())) == ("failed", 1)


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ({"step": on("used"), "optimizer": over("idle")}, "none of the optimizer's parameters"),
        ({"step": on("used"), "optimizer": lambda _: helpers.sgd(OTHER)}, "not a parameter of the"),
        ({"step": lambda model, batch: None}, "returns its loss"),
        ({"step": lambda *given: rt.Output(on("used")(*given).loss, weight=0)}, "left out"),
        ({"step": lambda *given: on("used")(*given).loss * torch.nan}, "finite loss"),
        ({"step": lambda *given: (on("used")(*given).loss * 0).sqrt()}, "finite loss and gradient"),
        (
            {
                "step": None,
                "optimizer": None,
                "phases": [rt.Phase(name, on("used"), over(name)) for name in ("used", "idle")],
            },
            "The phase 'idle' gives none",
        ),
    ],
)
def test_a_run_that_trains_nothing_does_not_complete(trainer, parts, text):
    for _ in range(2):  # Nor does it when it is resumed at its end.
        with pytest.raises(rt.ConfigError, match=text):
            trainer(name="r").fit(helpers.learner(model=two_heads, **parts), helpers.loader())


def test_nor_does_it_stop_early(trainer):
    learner = helpers.learner(model=two_heads, step=on("used"), optimizer=over("idle"))
    own = trainer(epochs=9, early_stopping=lambda history: "no better")
    with pytest.raises(rt.ConfigError, match="none of the optimizer's parameters"):
        own.fit(learner, helpers.loader(), helpers.loader())


@pytest.mark.parametrize("only", [1, 6])
def test_a_step_may_have_a_gradient_only_sometimes(trainer, only):
    def step(model, batch):
        return on("used" if rt.context().step == only else "idle")(model, batch)

    learner = helpers.learner(model=two_heads, step=step, optimizer=over("used"))
    result = scenarios.resumed(trainer, learner, helpers.loader(), stop=4, epochs=2)
    assert (result.status, result.warnings) == ("completed", [])


def forgetful(model, batch):
    helpers.mse(model, batch)


@pytest.mark.parametrize(
    ("valid_step", "steps"), [(forgetful, 3), (lambda *given: forgetful(*given), 6)]
)
def test_a_validation_that_measures_nothing_is_refused(trainer, tmp_path, valid_step, steps):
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
        (lambda *given: helpers.mse(*given) if rt.context().epoch == 2 else None, []),
        (lambda *given: rt.context().log("sample", "a text"), []),
        (forgetful, [Scoring()]),
    ],
)
def test_a_validation_may_measure_late_or_by_logging(trainer, valid_step, callbacks):
    own = trainer(epochs=2, callbacks=callbacks)
    assert (
        own.fit(helpers.learner(valid_step=valid_step), helpers.loader(), helpers.loader()).epochs
        == 2
    )


def test_a_validation_may_only_log_its_numbers(trainer):
    learner = helpers.learner(
        valid_step=lambda *given: rt.context().log("mse", helpers.mse(*given).loss)
    )
    result = trainer(monitor="valid/mse", mode="min").fit(
        learner, helpers.loader(), helpers.loader()
    )
    expected = helpers.mse(result.model, helpers.regression().tensors).loss.item()
    assert result.metrics["valid/mse"] == pytest.approx(expected, rel=1e-5)
