"""Assertions that a changed setting or a damaged `job.json` is refused."""

import json

import helpers
import pytest
import torch
from helpers import file_contents
from job_variants import (
    job,
    l1,
)

import raytrainer as rt


def sgd(lr):
    """Return a function that builds SGD with this rate."""
    return lambda model: torch.optim.SGD(model.parameters(), lr)


def lambda_schedule(factor):
    """Return a function that builds a schedule with a constant factor."""
    return lambda optimizer, total: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: factor)


def assert_other_settings_are_refused(trainer, tmp_path, settings, fields, message):
    """Assert that a finished run refuses a change, unless it is resumed by force or extended."""

    def fit(settings, fields):
        run_trainer = trainer(**{"name": "r", "epochs": 2, "params": {"fold": 1}} | settings)
        return run_trainer.fit(
            *job(**{"optimizer": sgd(0.1), "scheduler": lambda_schedule(1.0)} | fields)
        )

    first, before = fit({}, {}), file_contents(tmp_path)
    with pytest.raises(rt.ConfigError, match=message):
        fit(settings, fields)
    assert file_contents(tmp_path) == before
    helpers.assert_same_bits(fit({"if_exists": "resume"} | settings, fields).model, first.model)
    helpers.assert_same_bits(fit({"threads": 1}, {"micro_batch_size": 4}).model, first.model)
    assert fit(settings | {"epochs": 3}, fields).epochs == 3


def assert_damaged_identity_is_refused(trainer, tmp_path, content):
    """Write `content` to `job.json`. Only `if_exists="resume"` may go on, and sets it aside."""
    trainer(name="r").fit(*job())
    (tmp_path / "runs/r/job.json").write_text(content)
    before = file_contents(tmp_path)
    with pytest.raises(rt.ConfigError, match=r'job\.json.*if_exists="resume"'):
        trainer(name="r", epochs=2).fit(*job(step=l1))
    assert file_contents(tmp_path) == before
    assert trainer(name="r", epochs=2, if_exists="resume").fit(*job()).epochs == 2
    assert [path.read_text() for path in tmp_path.glob("runs/r/damaged/*")] == [content]
    with pytest.raises(rt.ConfigError, match="step differs"):
        trainer(name="r", epochs=3).fit(*job(step=l1))


def assert_wrong_types_count_as_damage(trainer, tmp_path, wrong):
    """Merge `wrong` into `job.json`, and assert that the file is then taken for damaged."""
    trainer(name="r").fit(*job())
    path = tmp_path / "runs/r/job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | wrong))
    with pytest.raises(rt.ConfigError, match=r'job\.json is damaged.*if_exists="resume"'):
        trainer(name="r", epochs=2).fit(*job())
    assert trainer(name="r", epochs=2, if_exists="resume").fit(*job()).epochs == 2
