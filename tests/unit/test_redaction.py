"""Secrets are hidden wherever they come in, and what only looks like one is kept."""

import json
import logging
import os
import traceback
import uuid
from argparse import Namespace
from urllib.parse import quote

import helpers
import pytest

import raytrainer as rt
from raytrainer import redaction
from raytrainer.redaction import redact, redact_all

URI = "https://me:hunter2@host/data"


@pytest.fixture(autouse=True)
def no_value_is_known(monkeypatch):
    """Else one test's secret would be hidden in the next by its value alone."""
    monkeypatch.setattr(redaction, "_values", redaction._KnownSecrets())


@pytest.mark.parametrize(
    "value",
    [
        *(f"https://host/x?a=1&{name}=hunter2" for name in ("auth", "pass", "X-Amz-Signature")),
        "https://host/x#access_token=hunter2",
        "host=db password=hunter2 user=me",
        "AccountName=me;AccountKey=hunter2==;",
        "Authorization: Bearer hunter2",
        str({"apiKey": "hunter2 and more"}),
        Namespace(hf_token="hunter2"),
        Namespace(token="hunter2"),
        "Max retries exceeded with url: /x?token=hunter2",
        "dsn='host=db password=a,hunter2'",
        "db:\n  password: hunter2",
        "login --api-key hunter2",
        [("password", "hunter2")],
        *({name: "hunter2"} for name in ("wandb_api_key", "HF_TOKEN", "db.password", "token")),
        {"aws": {"credentials": {"id": "hunter2"}}},
        {"auth": ("me", "hunter2")},
    ],
)
def test_a_secret_is_hidden_for_good(value):
    assert "hunter2" not in str(hidden := redact_all(value))
    assert redact_all(hidden) == hidden


def test_what_is_no_secret_stays():
    params = {"max_tokens": 5, "pad_token": "<pad>", "eos_token": "</s>", "tokenizer": "gpt2"}
    params |= {"label_key": "y", "num_key_value_heads": 2, "use_auth_token": True, "passes": "2"}
    params |= {"data": "s3://bucket/x?region=eu&scheme=http", "api_key": None, "blank_token": 0}
    params |= {"pass": "forward", "token": "bpe", "eod_token": "<|eod|>", "n_secrets": 8}
    assert redact_all(params) == params
    text = "Invalid credentials: expired. token=the, key=3, api_key=None"
    assert redact(text) == text


@pytest.mark.parametrize("workers", [0, 2])
def test_nothing_that_is_stored_or_shown_holds_one(trainer, tmp_path, capsys, workers):
    secret = URI

    class AtEpochEnd(rt.Callback):
        def on_epoch_end(self, context):
            context.log(f"late {secret}", 1.0)

    def step(model, batch):
        rt.context().log(f"lag {secret}", 1.0)
        rt.context().log(f"said {secret}", "text")
        if rt.context().step == 5:
            try:
                open(secret).close()
            except OSError as error:
                raise ValueError(f"cannot read {secret}") from error
        return helpers.mse(model, batch)

    metrics = {f"on {URI}": lambda output: 2.0, "by": lambda output: {secret: 3.0}}
    own = trainer(name="r", workers=workers, epochs=2, metrics=metrics, progress="plain")
    own.callbacks = [AtEpochEnd()]
    own.monitor, own.mode, own.params = f"train/on {URI}", "min", {"wandb_api_key": "hunter2"}
    with pytest.raises(rt.TrainingError, match="cannot read https://host/data") as raised:
        own.fit(helpers.learner(step=step), helpers.loader())
    shown = [traceback.format_exception(raised.value), capsys.readouterr(), repr(own)]
    assert "hunter2" not in str([shown, helpers.stored_bytes(tmp_path)])
    assert rt.open_run(tmp_path / "runs/r").history[0]["train/on https://host/data"] == 2


def test_two_metrics_never_become_one(trainer):
    def logging(*names):
        def step(model, batch):
            for value, name in enumerate(names):
                rt.context().log(name, value)
            return helpers.mse(model, batch)

        return helpers.learner(step=step)

    metrics = trainer().fit(logging("secret=0", "secret=1"), helpers.loader()).metrics
    assert (metrics["train/secret=0"], metrics["train/secret=1"]) == (0, 1)
    with pytest.raises(rt.ConfigError, match="once their secrets are hidden"):
        trainer().fit(logging("s3://a?key=1", "s3://a?key=2"), helpers.loader())


def noted():
    error = ValueError("failed")
    error.add_note(URI)
    return error


@pytest.mark.parametrize(
    "make",
    [noted, lambda: ExceptionGroup("all", [ValueError(URI)]), lambda: OSError(ValueError(URI))],
    ids=["note", "group", "wrapped"],
)
def test_an_error_holds_none_in_its_notes_or_in_the_errors_within(trainer, make):
    def step(model, batch):
        raise make()

    with pytest.raises(rt.TrainingError) as raised:
        trainer().fit(helpers.learner(step=step), helpers.loader())
    shown = "".join(traceback.format_exception(raised.value))
    assert ("https://host/data" in shown, "hunter2" in shown) == (True, False)


def test_a_warning_is_not_stored_under_one(trainer, tmp_path):
    warn = helpers.At(1, lambda context: context._outbox.warn(URI))
    result = trainer(callbacks=[warn]).fit(helpers.learner(), helpers.loader())
    assert result.warnings == ["https://host/data"]
    assert b"hunter2" not in helpers.stored_bytes(tmp_path)


@pytest.fixture
def secret():
    """A value that no other test has made known."""
    return f"v{uuid.uuid4().hex}"


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "DB_PASS", "SECRET_KEY_BASE", "VENDOR_KEY"]
)
def test_the_value_of_a_secret_variable_is_hidden_in_any_text(monkeypatch, secret, name):
    assert redact(f"401 for {secret}.") == f"401 for {secret}."
    monkeypatch.setenv(name, secret)
    assert redact(f"401 for {secret}.") == "401 for ***."
    assert redact_all({"login": [f"x{secret}"], secret: 1}) == {"login": ["x***"], "***": 1}


def test_so_are_its_other_spellings_and_a_password_in_a_variables_uri(monkeypatch, secret):
    monkeypatch.setenv("DB_PASSWORD", odd := f'{secret[:9]}/"é\\{secret[9:18]}')
    monkeypatch.setenv("DATABASE_URL", f"postgresql://me:{secret[18:]}@host/db")
    text = f"{odd!r} {json.dumps(odd)} {quote(odd, safe='')} {secret[18:]} hf_{'aB' * 17}"
    assert redact(text) == """'***' "***" *** *** ***"""


def test_so_is_hugging_faces_token_file(monkeypatch, tmp_path, secret):
    (tmp_path / "token").write_text(f"{secret}\n")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert redact(f"as {secret}") == "as ***"


def test_ordinary_values_are_not_taken_for_secrets(monkeypatch, tmp_path):
    variables = {"TOKENIZERS_PARALLELISM": "disabled-1", "MAX_TOKENS": "131072", "PWD": "/no/x1"}
    variables |= {"PAD_TOKEN": "<|pad-0|>", "SORT_KEY": "created_at", "DB_PASSWORD": "training"}
    variables |= {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path), "HF_TOKEN_PATH": "/no/token1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    params = {"max_tokens": "4096-ish", "tokenizer": "bert-base", "sort_key": "length_2"}
    params |= {"pad_token": "endoftext0", "values": list(variables.values())}
    assert redact_all(params) == params
    assert redact(str(params)) == str(params)


@pytest.mark.parametrize("workers", [0, 2])
def test_no_stored_file_holds_a_secret_that_is_known_by_its_value(
    trainer, tmp_path, monkeypatch, capsys, workers
):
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
    own = trainer(name="r", workers=workers, epochs=2, loggers=[rt.TensorBoard()])
    own.loggers += [rt.MLflow(tags={"who": token})] * (workers == 0)
    own.params = {"hub": token, "db": {"password": password}, "command": f"login {password}"}
    with pytest.raises(rt.TrainingError, match=r"401 for \*\*\* \*\*\* \*\*\*") as raised:
        own.fit(helpers.learner(step=step), helpers.loader())
    found = str([traceback.format_exception(raised.value), helpers.stored_bytes(tmp_path / "runs")])
    assert [each in found for each in (token, password, remote)] == [False] * 3
    assert rt.open_run(tmp_path / "runs/r").params["command"] == "login ***"


def test_a_secret_is_refused_as_a_name_and_as_state(trainer, tmp_path, monkeypatch, secret):
    class Uploader(rt.Callback):
        def state_dict(self):
            return {"login": secret}

    monkeypatch.setenv("HF_TOKEN", secret)
    with pytest.raises(rt.ConfigError, match=r"name='run-\*\*\*'.*holds a secret"):
        trainer(name=f"run-{secret}")
    keeping = helpers.At(1, lambda context: context.state.update(login=secret))
    for callback in (Uploader(), keeping):
        with pytest.raises(rt.ConfigError, match=r"\['login'\] holds a secret"):
            trainer(callbacks=[callback]).fit(helpers.learner(), helpers.loader())
    assert secret.encode() not in helpers.stored_bytes(tmp_path)


@pytest.mark.slow
def test_a_model_that_holds_one_is_not_sent_to_mlflow(
    trainer, tmp_path, monkeypatch, caplog, secret
):
    monkeypatch.setenv("HF_TOKEN", secret)
    (model := helpers.linear()).login = secret
    trainer(loggers=[rt.MLflow(log_model=True)]).fit(helpers.learner(model=model), helpers.loader())
    assert "model.pth would hold a secret" in caplog.text
    assert secret.encode() not in helpers.stored_bytes(tmp_path)


ESCAPE = "\x1b]0;title\x07\x9b2J"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", ["monitor", "raise"])
def test_a_control_code_in_an_error_is_shown_as_text(trainer, capsys, workers, fault):
    def step(model, batch):
        rt.context().log(f"lag{ESCAPE}", 1.0)
        if fault == "raise":
            raise ValueError(f"bad row {ESCAPE}")
        return helpers.mse(model, batch)

    own = trainer(workers=workers, monitor="valid/nothing", mode="min", progress="plain")
    with pytest.raises(rt.RaytrainerError, match=r"\\x1b]0;title") as raised:
        own.fit(helpers.learner(step=step), helpers.loader(), helpers.loader())
    shown = "".join([*traceback.format_exception(raised.value), *capsys.readouterr()])
    assert set(shown).isdisjoint("\x1b\x07\x9b")


def test_nor_does_one_reach_a_log_handler(caplog):
    logging.getLogger("raytrainer").warning("The file has %s", f"extra{ESCAPE}")
    assert caplog.messages == [r"The file has extra\x1b]0;title\x07\x9b2J"]
