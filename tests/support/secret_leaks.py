"""A failing run that leaks secrets in every way it can, for the tests of redaction."""

import logging
import os
import traceback
import uuid

import helpers
import pytest

import raytrainer as rt


def assert_known_secrets_are_not_stored(trainer, tmp_path, monkeypatch, *, workers, mlflow=False):
    """Assert that neither the error nor a stored file holds a secret that is known by its value.

    One secret is in the driver's environment, one in `params`, and one in the workers' environment.
    """
    token, password, remote = (f"v{uuid.uuid4().hex}" for _ in range(3))
    monkeypatch.setenv("HF_TOKEN", token)
    (tmp_path / "password").write_text(password)
    (tmp_path / "remote").write_text(remote)

    def step(model, batch):
        os.environ["WORKERS_TOKEN"] = (tmp_path / "remote").read_text()  # As on another machine.
        text = f"{token} {(tmp_path / 'password').read_text()} {os.environ['WORKERS_TOKEN']}"
        print(text)
        logging.getLogger("mine").warning(text)
        rt.context().log("said", text)
        rt.context().log(f"calls with {token}", 1.0)
        if rt.context().step == 5:
            raise PermissionError(f"401 for {text}")
        return helpers.mse(model, batch)

    monkeypatch.setenv("WORKERS_TOKEN", "")
    loggers = [rt.TensorBoard(), *([rt.MLflow(tags={"who": token})] if mlflow else [])]
    run_trainer = trainer(name="r", workers=workers, epochs=2, loggers=loggers)
    run_trainer.params = {"hub": token, "db": {"password": password}}
    run_trainer.params["command"] = f"login {password}"
    with pytest.raises(rt.TrainingError, match=r"401 for \*\*\* \*\*\* \*\*\*") as raised:
        run_trainer.fit(helpers.learner(step=step), helpers.loader())
    output = str(
        [traceback.format_exception(raised.value), helpers.stored_bytes(tmp_path / "runs")]
    )
    assert [secret for secret in (token, password, remote) if secret in output] == []
    assert rt.open_run(tmp_path / "runs/r").params["command"] == "login ***"
