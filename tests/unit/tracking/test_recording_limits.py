"""Tests that a program which would record without bounds is refused early."""

import helpers
import pytest

import raytrainer as rt
from raytrainer.utils import validation


@pytest.mark.parametrize("value", [0.5, "a text"])
@pytest.mark.parametrize("hook", ["on_step_end", "on_validation_end", "on_epoch_end"])
def test_too_many_names_from_a_hook_are_refused(trainer, tmp_path, monkeypatch, hook, value):
    def fit(name, count):
        def log(self, context):
            for number in range(count):
                context.log(f"name{number}", value)

        callback = type("Logging", (rt.Callback,), {hook: log})()
        run_trainer = trainer(name=name, callbacks=[callback])
        return run_trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())

    monkeypatch.setattr(validation, "METRIC_NAMES", 20)
    assert fit("few", 20).status == "completed"
    with pytest.raises(rt.ConfigError, match="'name20' is one more than 20"):
        fit("many", 40)
    assert not any(
        "name0" in key for row in rt.open_run(tmp_path / "runs/many").history for key in row
    )


def self_referencing():
    params = {}
    params["self"] = params
    return params


@pytest.mark.parametrize(
    "params",
    [
        lambda: {"text": "some words " * 1_200_000},
        lambda: {f"text{n}": "x" * 100_000 for n in range(130)},
        lambda: {"nested": {"indices": [1] * 3_000_000}},
        self_referencing,
    ],
)
def test_oversized_params_are_refused_when_the_trainer_is_built(trainer, params):
    with pytest.raises(rt.ConfigError, match="params is too large"):
        trainer(params=params())


def test_params_just_under_the_limit_are_recorded(trainer, monkeypatch):
    monkeypatch.setattr(validation, "PARAMS_BYTES", 1100)
    params = {"text": "x" * 1000, "sizes": [1, 2.5, None]}
    result = trainer(params=params).fit(helpers.learner(), helpers.loader())
    assert rt.open_run(result.path).params == params
