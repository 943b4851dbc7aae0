"""Tests the `settings.yaml` that a run stores, and how `from_config` reads it back."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import helpers
import numpy as np
import pytest
import torch
import yaml

import raytrainer as rt
from raytrainer.settings.stored import settings_yaml


def fit(trainer):
    return trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())


def stored(result):
    return yaml.safe_load((Path(result.path) / "settings.yaml").read_text())


def test_a_run_resumes_from_its_stored_settings(trainer):
    params = {"lr": np.float32(0.5), "data": Path("data"), "sizes": (1, 2)}
    settings = {"seed": 5, "early_stopping": rt.EarlyStopping(patience=9), "params": params}
    first = fit(trainer(epochs=1, device=torch.device("cpu"), **settings))
    resumed = fit(rt.Trainer.from_cli(["--config", first.path, "--epochs", "2"]))
    assert resumed.path == first.path
    helpers.assert_same_bits(resumed.model, fit(trainer(epochs=2, **settings)).model)
    assert not [warning for warning in resumed.warnings if "params" in warning]
    assert stored(resumed)["epochs"] == 2
    assert stored(resumed)["params"] == {"lr": 0.5, "data": "data", "sizes": [1, 2]}


def test_a_refused_or_idle_fit_leaves_the_stored_settings(trainer):
    first = fit(trainer(name="run", epochs=2))
    before = stored(first)
    with pytest.raises(rt.ConfigError):
        fit(trainer(name="run", epochs=3, seed=1))
    fit(trainer(name="run", epochs=2, log_file=False))
    assert stored(first) == before


def test_a_run_without_the_file_gets_it_when_it_is_resumed(trainer):
    first = fit(trainer(name="run", epochs=1))
    (Path(first.path) / "settings.yaml").unlink()
    with pytest.raises(rt.ConfigError, match=r"without settings\.yaml"):
        rt.Trainer.from_config(first.path)
    assert stored(fit(trainer(name="run", epochs=2)))["epochs"] == 2


def test_a_secret_is_not_stored_and_must_be_given_again(trainer):
    params = {"lr": 1, "service": {"api_key": "x7Kq2-stored-key"}}
    result = fit(trainer(params=params))
    assert stored(result)["params"] == {"lr": 1, "service": {"api_key": "<redacted>"}}
    with pytest.raises(rt.ConfigError, match=r"<redacted> for params\.service\.api_key"):
        rt.Trainer.from_config(result.path)
    assert rt.Trainer.from_config(result.path, params=params | {"lr": 2}).params == params
    flags = ["--config", result.path, "--params.service.api_key", "x7Kq2-stored-key"]
    assert rt.Trainer.from_cli(flags).params == params


@pytest.mark.parametrize(
    "settings",
    [
        {"loggers": [rt.CSV(), rt.MLflow("https://me:Pw9x-in-uri@tracker.invalid")]},
        {"storage_path": "s3://me:Pw9x-in-uri@bucket/runs"},
        {"params": {"urls": ["a", "https://data.invalid/?token=Pw9x-in-uri"]}},
        {"params": {"https://me:Pw9x-in-uri@data.invalid": 1}},
        {"params": {"auth": ("me", "Pw9x")}},
        {"params": {"dtype": torch.bfloat16}},
        {"params": {"ids": list(range(50_000))}},
        {"early_stopping": lambda history: None},
        {"checkpoints": rt.Checkpoints(keep=(rt.KeepLast(), lambda checkpoints: checkpoints))},
        {"strategy": rt.Strategy()},
        {"strategy": rt.FSDP((torch.nn.Linear,))},
        {"loop": lambda training: None},
    ],
)
def test_what_was_not_stored_is_never_replaced_silently(settings, tmp_path):
    original = rt.Trainer(**settings, skip_steps=[])
    (file := tmp_path / "settings.yaml").write_text(settings_yaml(original))
    assert "Pw9x" not in file.read_text()
    with pytest.raises(rt.ConfigError, match=f"only <.*> for {next(iter(settings))}"):
        rt.Trainer.from_config(file)
    again = rt.Trainer.from_config(file, **settings)
    assert dataclasses.replace(again, interrupter=original.interrupter) == original


def test_callbacks_metrics_and_listeners_are_named_in_the_file_and_when_it_is_read(trainer, caplog):
    @dataclasses.dataclass
    class Printer(rt.Listener):
        def handle(self, events):
            pass

    code = {"callbacks": [rt.Callback()], "metrics": {"one": lambda output: 1.0}}
    code["loggers"] = [Printer(), rt.TensorBoard()]
    result = fit(trainer(**code))
    assert stored(result)["callbacks"] == "<not stored: Callback>"
    caplog.clear()
    again = rt.Trainer.from_config(result.path, **code)
    assert ({name: getattr(again, name) for name in code}, caplog.text) == (code, "")
    assert rt.Trainer.from_config(result.path).loggers == [rt.TensorBoard()]
    assert all(f"<not stored: {name}>" in caplog.text for name in ("Callback", "one", "Printer"))


def test_a_subclass_has_its_own_fields_read_and_stored():
    @dataclasses.dataclass(kw_only=True)
    class TeamTrainer(rt.Trainer):
        team: str = ""

    @dataclasses.dataclass(kw_only=True)
    class OpaqueTrainer(TeamTrainer):
        client: "NotImported" = None  # noqa: F821

    made = OpaqueTrainer.from_cli(["--team", "007"], client=object())
    assert "team: '007'\nclient: '<not stored: object>'" in settings_yaml(made)


def test_the_flag_parser_is_imported_only_by_from_cli():
    code = "import sys, raytrainer as rt; rt.Trainer.from_config({}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"jsonargparse", "docstring_parser", "omegaconf"}.isdisjoint(modules)
