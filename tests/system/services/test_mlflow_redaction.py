"""Tests that no secret reaches MLflow's store."""

import uuid

import helpers
from secret_leaks import assert_known_secrets_are_not_stored

import raytrainer as rt


def test_mlflow_stores_no_secret_that_is_known_by_its_value(trainer, tmp_path, monkeypatch):
    assert_known_secrets_are_not_stored(trainer, tmp_path, monkeypatch, workers=0, mlflow=True)


def test_model_that_holds_a_secret_is_not_sent_to_mlflow(trainer, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HF_TOKEN", secret := f"v{uuid.uuid4().hex}")
    (model := helpers.linear()).login = secret
    trainer(loggers=[rt.MLflow(log_model=True)]).fit(helpers.learner(model=model), helpers.loader())
    assert "model.pth would hold a secret" in caplog.text
    assert secret.encode() not in helpers.stored_bytes(tmp_path)
