"""Tests that wrong settings of the W&B and CSV loggers are refused before anything is lost."""

import sys

import helpers
import pytest

import raytrainer as rt


@pytest.mark.parametrize(
    "settings",
    [{"project": "a/b"}, {"entity": ""}, {"tags": "one"}, {"tags": [""]}, {"every_steps": 0}],
)
def test_wrong_setting_is_named(settings):
    with pytest.raises(rt.ConfigError, match=f"WandB.{next(iter(settings))}"):
        rt.WandB(**settings)


@pytest.mark.parametrize("logger", [rt.WandB(), rt.CSV()])
def test_logger_is_listed_once(trainer, logger):
    with pytest.raises(rt.ConfigError, match=f"list one {type(logger).__name__}"):
        trainer(loggers=[logger, logger])


def test_missing_package_is_named_before_a_restart_deletes_the_run(trainer, monkeypatch):
    earlier = trainer(name="r").fit(helpers.learner(), helpers.loader())
    monkeypatch.setitem(sys.modules, "wandb", None)
    configured = trainer(name="r", if_exists="restart", loggers=[rt.WandB()])
    with pytest.raises(rt.ConfigError, match=r"raytrainer\[wandb\]"):
        configured.fit(helpers.learner(), helpers.loader())
    assert rt.open_run(earlier.path).checkpoints
