"""Tests that secrets are redacted wherever they enter, and that other values are kept."""

import json
import logging
import traceback
import uuid
from argparse import Namespace
from urllib.parse import quote

import helpers
import pytest
from secret_leaks import assert_known_secrets_are_not_stored

import raytrainer as rt
from raytrainer import redaction
from raytrainer.redaction import redact, redact_all

URI = "https://me:hunter2@host/data"


@pytest.fixture(autouse=True)
def forget_known_secrets(monkeypatch):
    """Forget earlier tests' secrets, which would otherwise be redacted by their values alone."""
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
def test_secret_is_redacted_and_stays_redacted(value):
    assert "hunter2" not in str(hidden := redact_all(value))
    assert redact_all(hidden) == hidden


def test_values_that_only_resemble_secrets_are_kept():
    params = {"max_tokens": 5, "pad_token": "<pad>", "eos_token": "</s>", "tokenizer": "gpt2"}
    params |= {"label_key": "y", "num_key_value_heads": 2, "use_auth_token": True, "passes": "2"}
    params |= {"data": "s3://bucket/x?region=eu&scheme=http", "api_key": None, "blank_token": 0}
    params |= {"pass": "forward", "token": "bpe", "eod_token": "<|eod|>", "n_secrets": 8}
    assert redact_all(params) == params
    text = "Invalid credentials: expired. token=the, key=3, api_key=None"
    assert redact(text) == text


@pytest.mark.parametrize("workers", [0, 2])
def test_no_stored_or_shown_text_holds_a_password(trainer, tmp_path, capsys, workers):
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
    run_trainer = trainer(name="r", workers=workers, epochs=2, metrics=metrics, progress="plain")
    run_trainer.callbacks = [AtEpochEnd()]
    run_trainer.monitor, run_trainer.mode, run_trainer.params = (
        f"train/on {URI}",
        "min",
        {"wandb_api_key": "hunter2"},
    )
    with pytest.raises(rt.TrainingError, match="cannot read https://host/data") as raised:
        run_trainer.fit(helpers.learner(step=step), helpers.loader())
    shown = [traceback.format_exception(raised.value), capsys.readouterr(), repr(run_trainer)]
    assert "hunter2" not in str([shown, helpers.stored_bytes(tmp_path)])
    assert rt.open_run(tmp_path / "runs/r").history[0]["train/on https://host/data"] == 2


def test_redaction_never_merges_two_metric_names(trainer):
    def learner_that_logs(*names):
        def step(model, batch):
            for value, name in enumerate(names):
                rt.context().log(name, value)
            return helpers.mse(model, batch)

        return helpers.learner(step=step)

    metrics = trainer().fit(learner_that_logs("secret=0", "secret=1"), helpers.loader()).metrics
    assert (metrics["train/secret=0"], metrics["train/secret=1"]) == (0, 1)
    with pytest.raises(rt.ConfigError, match="once their secrets are hidden"):
        trainer().fit(learner_that_logs("s3://a?key=1", "s3://a?key=2"), helpers.loader())


def error_with_note():
    error = ValueError("failed")
    error.add_note(URI)
    return error


@pytest.mark.parametrize(
    "make_error",
    [
        error_with_note,
        lambda: ExceptionGroup("all", [ValueError(URI)]),
        lambda: OSError(ValueError(URI)),
    ],
    ids=["note", "group", "wrapped"],
)
def test_error_notes_and_nested_errors_are_redacted(trainer, make_error):
    def step(model, batch):
        raise make_error()

    with pytest.raises(rt.TrainingError) as raised:
        trainer().fit(helpers.learner(step=step), helpers.loader())
    shown = "".join(traceback.format_exception(raised.value))
    assert ("https://host/data" in shown, "hunter2" in shown) == (True, False)


def test_warning_is_redacted_before_it_is_stored(trainer, tmp_path):
    warn = helpers.At(1, lambda context: context._event_buffer.warn(URI))
    result = trainer(callbacks=[warn]).fit(helpers.learner(), helpers.loader())
    assert result.warnings == ["https://host/data"]
    assert b"hunter2" not in helpers.stored_bytes(tmp_path)


@pytest.fixture
def secret():
    """Return a value that no other test has registered as a secret."""
    return f"v{uuid.uuid4().hex}"


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "DB_PASS", "SECRET_KEY_BASE", "VENDOR_KEY"]
)
def test_value_of_a_secret_variable_is_redacted_in_any_text(monkeypatch, secret, name):
    assert redact(f"401 for {secret}.") == f"401 for {secret}."
    monkeypatch.setenv(name, secret)
    assert redact(f"401 for {secret}.") == "401 for ***."
    assert redact_all({"login": [f"x{secret}"], secret: 1}) == {"login": ["x***"], "***": 1}


def test_escaped_secrets_and_uri_passwords_are_redacted(monkeypatch, secret):
    monkeypatch.setenv("DB_PASSWORD", value := f'{secret[:9]}/"é\\{secret[9:18]}')
    monkeypatch.setenv("DATABASE_URL", f"postgresql://me:{secret[18:]}@host/db")
    text = f"{value!r} {json.dumps(value)} {quote(value, safe='')} {secret[18:]} hf_{'aB' * 17}"
    assert redact(text) == """'***' "***" *** *** ***"""


def test_hugging_face_token_file_is_redacted(monkeypatch, tmp_path, secret):
    (tmp_path / "token").write_text(f"{secret}\n")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert redact(f"as {secret}") == "as ***"


def test_ordinary_variable_values_are_kept(monkeypatch, tmp_path):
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
    trainer, tmp_path, monkeypatch, workers
):
    assert_known_secrets_are_not_stored(trainer, tmp_path, monkeypatch, workers=workers)


def test_secret_is_refused_as_run_name_and_as_state(trainer, tmp_path, monkeypatch, secret):
    class Uploader(rt.Callback):
        def state_dict(self):
            return {"login": secret}

    monkeypatch.setenv("HF_TOKEN", secret)
    with pytest.raises(rt.ConfigError, match=r"name='run-\*\*\*'.*holds a secret"):
        trainer(name=f"run-{secret}")
    stores_secret = helpers.At(1, lambda context: context.state.update(login=secret))
    for callback in (Uploader(), stores_secret):
        with pytest.raises(rt.ConfigError, match=r"\['login'\] holds a secret"):
            trainer(callbacks=[callback]).fit(helpers.learner(), helpers.loader())
    assert secret.encode() not in helpers.stored_bytes(tmp_path)


ESCAPE = "\x1b]0;title\x07\x9b2J"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", ["monitor", "raise"])
def test_control_codes_in_errors_are_escaped(trainer, capsys, workers, fault):
    def step(model, batch):
        rt.context().log(f"lag{ESCAPE}", 1.0)
        if fault == "raise":
            raise ValueError(f"bad row {ESCAPE}")
        return helpers.mse(model, batch)

    run_trainer = trainer(workers=workers, monitor="valid/nothing", mode="min", progress="plain")
    with pytest.raises(rt.RaytrainerError, match=r"\\x1b]0;title") as raised:
        run_trainer.fit(helpers.learner(step=step), helpers.loader(), helpers.loader())
    shown = "".join([*traceback.format_exception(raised.value), *capsys.readouterr()])
    assert set(shown).isdisjoint("\x1b\x07\x9b")


def test_control_codes_in_log_messages_are_escaped(caplog):
    logging.getLogger("raytrainer").warning("The file has %s", f"extra{ESCAPE}")
    assert caplog.messages == [r"The file has extra\x1b]0;title\x07\x9b2J"]
