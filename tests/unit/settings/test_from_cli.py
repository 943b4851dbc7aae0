"""Tests `Trainer.from_cli`: its flags, their precedence, `--help` and `--print_config`."""

import dataclasses
import io
import re
import shlex

import pytest

import raytrainer as rt

PYTHON_ONLY = {"storage_filesystem", "loop", "metrics", "callbacks", "interrupter"}


def parse(line, **defaults):
    return rt.Trainer.from_cli(shlex.split(line), **defaults)


def printed(capsys, line, **defaults):
    with pytest.raises(SystemExit) as stop:
        parse(line, **defaults)
    assert stop.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--epochs 3", "epochs", 3),
        ("--epochs 3 --epochs=null", "epochs", None),
        ("--name 007", "name", "007"),
        ("--name [a]", "name", "[a]"),
        ("--storage-path=s3://b/my-runs", "storage_path", "s3://b/my-runs"),
        ("--deterministic", "deterministic", True),
        ("--log_file false", "log_file", False),
        ("--strategy fsdp", "strategy", "fsdp"),
        ("--strategy fsdp --strategy.offload", "strategy", rt.FSDP(offload=True)),
        ("--validate_every.steps 5", "validate_every", rt.Every(steps=5)),
        ("--early-stopping.patience 2", "early_stopping", rt.EarlyStopping(patience=2)),
        ("--early_stopping '{patience: 2}'", "early_stopping", rt.EarlyStopping(patience=2)),
        ("--checkpoints null", "checkpoints", None),
        (
            "--checkpoints.keep.last 4",
            "checkpoints",
            rt.Checkpoints(keep=(rt.KeepLast(4), rt.KeepBest())),
        ),
        ("--loggers []", "loggers", []),
        (
            "--loggers csv mlflow --loggers.mlflow.tags.a b",
            "loggers",
            [rt.CSV(), rt.MLflow(tags={"a": "b"})],
        ),
        ("--loggers.wandb.project p", "loggers", [rt.WandB("p")]),
        ("--skip_steps 3 4", "skip_steps", [3, 4]),
        ("--skip_steps [3,4]", "skip_steps", [3, 4]),
        ("--profile.start 2 --profile.stop 4", "profile", range(2, 4)),
        ("--params.lr 1e-3 --params.a.b -1e-3", "params", {"lr": 0.001, "a": {"b": -0.001}}),
        ("--params.items [1,2] --params.x \"'no'\"", "params", {"items": [1, 2], "x": "no"}),
    ],
)
def test_a_flag_sets_its_setting(line, name, value):
    assert getattr(parse(line), name) == value


def test_flags_win_over_the_files_wherever_they_stand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("epochs: 2\nseed: 2\nearly_stopping: {patience: 2, warmup: 2}")
    (tmp_path / "b").write_text("seed: 3\nparams: {lr: 3, beta1: 3}")
    line = "--epochs 4 --early_stopping.patience 4 --params.lr 4 --config a --config b"
    monkeypatch.setattr("sys.argv", ["train.py", *line.split(), "--params.beta2", "4"])
    stopping = rt.EarlyStopping(patience=1, min_delta=1)
    trainer = rt.Trainer.from_cli(epochs=1, threads=1, early_stopping=stopping, params={"n": 1})
    assert (trainer.threads, trainer.seed, trainer.epochs) == (1, 3, 4)
    assert trainer.early_stopping == rt.EarlyStopping(patience=4, min_delta=1, warmup=2)
    assert trainer.params == {"n": 1, "lr": 4, "beta1": 3, "beta2": 4}


def test_the_scripts_params_need_no_prefix_unless_the_trainer_has_that_name():
    trainer = parse("--batch-size 8 --seed 3", params={"batch_size": 1, "seed": 1})
    assert (trainer.seed, trainer.params) == (3, {"batch_size": 8, "seed": 1})


def test_the_scripts_params_have_flags_of_their_types():
    params = {"batch_size": 1, "prompt": "", "flip": False}
    line = "--params.batch-size 8 --params.prompt '[INST] no' --params.flip"
    assert parse(line, params=params).params == {
        "batch_size": 8,
        "prompt": "[INST] no",
        "flip": True,
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--epoch 3", r"--epoch: .*Did you mean epochs\?"),
        ("--max-epochs 3", "Use epochs"),
        ("--print-confg", "Did you mean print_config"),
        ("--early_stopping.patiense 3", "Did you mean patience"),
        ("--loggers.mlfow.experiment e", "Did you mean mlflow"),
        ("--lrr 1", "Did you mean lr"),
        ("--params.lrr 1", "Did you mean lr"),
        ("--epochs", "expected one argument"),
        ("--epochs ''", "use a whole number"),
        ("--epochs three", "use a whole number"),
        ("--callbacks my.Callback", "takes Python objects"),
        ("run.yaml", "run.yaml"),
        ("--config missing.yaml", "Cannot read the settings file missing.yaml"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(line, message):
    with pytest.raises(rt.ConfigError, match=message):
        parse(line, params={"lr": 0.1})


def test_every_field_has_a_described_flag_unless_it_holds_code(capsys):
    text = printed(capsys, "--help", epochs=12, params={"lr": 0.25})
    flags = dict(re.findall(r"^  --(\S+) \[?VALUE(.*?)(?=^  --|\Z)", text, re.M | re.S))
    options = {
        "": rt.Trainer,
        "strategy.": rt.FSDP,
        "early_stopping.": rt.EarlyStopping,
        "checkpoints.": rt.Checkpoints,
        "checkpoints.keep.best.": rt.KeepBest,
        "recovery.": rt.Recovery,
        "recovery.spare_every.": rt.Every,
        **{
            f"loggers.{c.__name__.lower()}.": c
            for c in (rt.MLflow, rt.TensorBoard, rt.WandB, rt.CSV)
        },
    }
    names = {p + f.name for p, cls in options.items() for f in dataclasses.fields(cls) if f.init}
    described = {name for name, about in flags.items() if "." in about.partition("(default")[0]}
    assert names - described == {*PYTHON_ONLY, "strategy.blocks"}
    assert "(default: 12)" in " ".join(flags["epochs"].split())
    assert "(default: 0.25)" in flags["params.lr"]


def test_the_printed_config_gives_the_same_trainer_and_hides_secrets(capsys, tmp_path):
    defaults = {"callbacks": [rt.Callback()], "params": {"api_key": "q8Zr4-printed-key"}}
    defaults["interrupter"] = rt.Interrupter()
    line = "--early_stopping.patience 2 --params.lr 1e-5 --skip_steps 3"
    text = printed(capsys, f"--print_config {line}", **defaults)
    assert "q8Zr4" not in text
    keys = set(re.findall(r"^(\w+):", text, re.M))
    assert keys >= {f.name for f in dataclasses.fields(rt.Trainer) if f.init} - PYTHON_ONLY
    (tmp_path / "run.yaml").write_text(text)
    assert parse(f"--config {tmp_path}/run.yaml", **defaults) == parse(line, **defaults)


def test_the_printed_config_reads_back_under_any_locale(monkeypatch, tmp_path):
    with io.TextIOWrapper((tmp_path / "run.yaml").open("wb"), "cp1252") as output:
        monkeypatch.setattr("sys.stdout", output)
        with pytest.raises(SystemExit):
            parse("--name größe --print_config")
    assert rt.Trainer.from_config(tmp_path / "run.yaml").name == "größe"
