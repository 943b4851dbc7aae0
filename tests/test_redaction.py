"""Secrets are hidden wherever they come in, and what only looks like one is kept."""

import traceback
from argparse import Namespace

import kit
import pytest

import raytrainer as rt
from raytrainer.redaction import redact, redact_all

URI = "https://me:hunter2@host/data"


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
        return kit.mse(model, batch)

    metrics = {f"on {URI}": lambda output: 2.0, "by": lambda output: {secret: 3.0}}
    own = trainer(name="r", workers=workers, epochs=2, metrics=metrics, progress="plain")
    own.callbacks = [AtEpochEnd()]
    own.monitor, own.mode, own.params = f"train/on {URI}", "min", {"wandb_api_key": "hunter2"}
    with pytest.raises(rt.TrainingError, match="cannot read https://host/data") as raised:
        own.fit(kit.learner(step=step), kit.loader())
    shown = [traceback.format_exception(raised.value), capsys.readouterr(), repr(own)]
    assert "hunter2" not in str([shown, kit.stored_bytes(tmp_path)])
    assert rt.open_run(tmp_path / "runs/r").history[0]["train/on https://host/data"] == 2


def test_two_metrics_never_become_one(trainer):
    def logging(*names):
        def step(model, batch):
            for value, name in enumerate(names):
                rt.context().log(name, value)
            return kit.mse(model, batch)

        return kit.learner(step=step)

    metrics = trainer().fit(logging("secret=0", "secret=1"), kit.loader()).metrics
    assert (metrics["train/secret=0"], metrics["train/secret=1"]) == (0, 1)
    with pytest.raises(rt.ConfigError, match="once their secrets are hidden"):
        trainer().fit(logging("s3://a?key=1", "s3://a?key=2"), kit.loader())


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
        trainer().fit(kit.learner(step=step), kit.loader())
    shown = "".join(traceback.format_exception(raised.value))
    assert ("https://host/data" in shown, "hunter2" in shown) == (True, False)


def test_a_warning_is_not_stored_under_one(trainer, tmp_path):
    warn = kit.At(1, lambda context: context._outbox.warn(URI))
    result = trainer(callbacks=[warn]).fit(kit.learner(), kit.loader())
    assert result.warnings == ["https://host/data"]
    assert b"hunter2" not in kit.stored_bytes(tmp_path)
