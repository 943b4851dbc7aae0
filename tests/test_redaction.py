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
    assert redact_all(params) == params
    text = "Invalid credentials: expired. token=the, key=3, api_key=None"
    assert redact(text) == text


@pytest.mark.parametrize("workers", [0, 2])
def test_nothing_that_is_stored_or_shown_holds_one(trainer, tmp_path, capsys, workers):
    secret = URI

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
    own.monitor, own.mode, own.params = f"train/on {URI}", "min", {"wandb_api_key": "hunter2"}
    with pytest.raises(rt.TrainingError, match="cannot read https://host/data") as raised:
        own.fit(kit.learner(step=step), kit.loader())
    shown = [traceback.format_exception(raised.value), capsys.readouterr(), repr(own)]
    assert "hunter2" not in str([shown, kit.stored_bytes(tmp_path)])
    assert rt.open_run(tmp_path / "runs/r").history[0]["train/on https://host/data"] == 2
