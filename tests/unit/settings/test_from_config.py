"""Tests `Trainer.from_config` against the constructor call that each file stands for."""

import dataclasses
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from torch import nn

import raytrainer as rt

FULL_FILE = """\
name: größe  # A comment.
epochs: 3
max_steps: 1e4
strategy: {offload: yes}
validate_every: {steps: 100}
early_stopping:
  patience: 2
  min_delta: 1e-3
checkpoints:
  every: {seconds: 60}
  keep: {last: 3, best: {metric: valid/f1, mode: max}}
recovery: {max_failures: 0, spare_every: null}
loggers:
  mlflow: {experiment: 2024, tags: {version: 1.10, fold: 3}}
  tensorboard:
  wandb: {project: p, tags: [a, 7]}
  csv: true
skip_steps: [4, 5]
profile: {start: 10, stop: 15}
params:
  lr: 1e-3
  model: {widths: [8, 16]}
  note: |
    two
    lines
"""
FULL = {
    "name": "größe",
    "epochs": 3,
    "max_steps": 10_000,
    "strategy": rt.FSDP(offload=True),
    "validate_every": rt.Every(steps=100),
    "early_stopping": rt.EarlyStopping(patience=2, min_delta=0.001),
    "checkpoints": rt.Checkpoints(
        every=rt.Every(seconds=60), keep=(rt.KeepLast(3), rt.KeepBest("valid/f1", "max"))
    ),
    "recovery": rt.Recovery(max_failures=0, spare_every=None),
    "loggers": [
        rt.MLflow(experiment="2024", tags={"version": "1.10", "fold": 3}),
        rt.TensorBoard(),
        rt.WandB("p", tags=["a", "7"]),
        rt.CSV(),
    ],
    "skip_steps": [4, 5],
    "profile": range(10, 15),
    "params": {"lr": 0.001, "model": {"widths": [8, 16]}, "note": "two\nlines\n"},
}


@pytest.fixture
def read(tmp_path):
    """Returns a function that builds a trainer from a file with the given text or bytes."""

    def read(text, **defaults):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return rt.Trainer.from_config(tmp_path / "run.yaml", **defaults)

    return read


def assert_built_as(trainer, **settings):
    expected = rt.Trainer(**settings, interrupter=trainer.interrupter)
    assert trainer == expected
    assert repr(trainer) == repr(expected)  # The types are the same too.


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, line_end):
    assert_built_as(read(FULL_FILE.replace("\n", line_end).encode(encoding)), **FULL)


def test_the_settings_that_a_run_stores_read_back_the_same(read):
    from raytrainer.settings.stored import settings_yaml

    texts = ["007", "no", "1e-3", "None", "", "${a}", "a: b", "\u2028\x85", "1_0", "1:30", "<<"]
    params = {"texts": texts, "by_class": {1: 1e-9, "2": float("inf")}, "on": None}
    settings = FULL | {"params": params, "name": "1e3"}
    assert_built_as(read(settings_yaml(rt.Trainer(**settings))), **settings)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("", {}),
        ("# Nothing yet.\nparams:\nrecovery:\ncheckpoints:\n#  weights: all\nloggers:\n", {}),
        ('{"epochs": 2, "params": {"lr": 1e-3}}', {"epochs": 2, "params": {"lr": 0.001}}),
        *((f"name: {n}", {"name": n}) for n in ("2024", "no", "007", "1.10", "2024-01-02", "1e3")),
        ("seed: 010\nmax_steps: 10_000", {"seed": 10, "max_steps": 10_000}),
        ("progress: none\nlog_file: No", {"progress": "none", "log_file": False}),
        ("checkpoints: null\nepochs: None", {"checkpoints": None}),
        ("epochs: '2'\nlog_file: 'false'", {"epochs": 2, "log_file": False}),
        ("strategy: zero1", {"strategy": "zero1"}),
        ("strategy: {fsdp: {reshard: false}}", {"strategy": rt.FSDP(reshard=False)}),
        ("loggers: []", {"loggers": []}),
        ("loggers: csv", {"loggers": [rt.CSV()]}),
        ("loggers: [CSV, {MLflow: {}}]", {"loggers": [rt.CSV(), rt.MLflow()]}),
        ("loggers: [{type: csv, every_steps: 1}]", {"loggers": [rt.CSV(every_steps=1)]}),
        (
            "checkpoints: {keep: {last: 5}}",
            {"checkpoints": rt.Checkpoints(keep=(rt.KeepLast(5), rt.KeepBest()))},
        ),
        (
            "checkpoints: {keep: [keep_last: 5]}",
            {"checkpoints": rt.Checkpoints(keep=rt.KeepLast(5))},
        ),
        (
            "params: {id: 007, time: 1:30, day: 2024-01-02, on: true, 3: -1E+2, n: 'no'}",
            {
                "params": {
                    "id": "007",
                    "time": "1:30",
                    "day": "2024-01-02",
                    "on": True,
                    3: -100.0,
                    "n": "no",
                }
            },
        ),
        (
            "params: {a: &a {x: 1, y: 2}, b: {<<: *a, y: 3}}",
            {"params": {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}},
        ),
    ],
)
def test_a_value_is_read_as_it_was_meant(read, text, settings):
    assert_built_as(read(text), **settings)


def test_a_param_takes_the_type_of_its_default(read):
    defaults = {"land": "de", "flip": True, "n": 1, "m": 1, "at": Path(), "betas": (0.9, 0.99)}
    text = "params: {land: no, flip: no, n: 007, m: 1e3, at: 2024, betas: [0.5, 1e-1]}"
    params = {"land": "no", "flip": False, "n": 7, "m": 1000, "at": Path("2024")}
    assert_built_as(read(text, params=defaults), params=params | {"betas": (0.5, 0.1)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", r"run.yaml: Trainer has no setting 'epoch'. Did you mean epochs\?"),
        ("max_epochs: 3", "Use epochs"),
        ("precision: bf16", r"Learner\(precision"),
        ("early_stopping: {patiense: 2}", "early_stopping has no setting 'patiense'.*patience"),
        ("checkpoints: {every: {step: 2}}", "checkpoints.every has no setting 'step'.*steps"),
        ("checkpoints: {keep: {lst: 2}}", "checkpoints.keep has no choice 'lst'.*mean last"),
        ("loggers: [mlfow]", "loggers has no choice 'mlfow'.*mean mlflow"),
        ("loggers: {csv: {every: 2}}", "loggers.csv has no setting 'every'.*every_steps"),
        ("loggers: {csv: null}", "loggers.csv=None: use true, false or a mapping"),
        ("early_stopping: {mode: min}", "early_stopping.patience is missing"),
        ("early_stopping: 3", "use a mapping with the keys metric, mode, patience"),
        ("checkpoints: off", "checkpoints='off': use a mapping .*, or null"),
        ("profile: [10, 15]", "use a mapping with the keys start, stop"),
        ("profile: {start: a, stop: 3}", "profile.start='a'"),
        ("epochs: 2.5", "epochs=2.5: use a whole number"),
        ("max_steps: 1.0", "max_steps=1.0: use a whole number"),
        ("epochs: 1,000", "epochs='1,000': use a whole number"),
        ("max_seconds: 1:30:00", "max_seconds='1:30:00': use a number"),
        ("params: {flip: no}", "params.flip='no': it may be a boolean or a word"),
        ("params: [1]", "use a mapping"),
        ("epochs: 1\nseed: 1\n'epochs': 2", "line 3: 'epochs' is given twice, first in line 1"),
        ("params:\n  lr: 1\n  lr: 2", "line 3: 'lr' is given twice"),
        ("storage_path: ${HOME}/runs", r"line 1: \$\{...\} is not filled in"),
        ("name:\xa0a\nepochs: 3", "no-break space"),
        ("params:\n  lr: 1e-3\xa0", "line 2: .*no-break space"),
        ("epochs:3", "with a space after the colon"),
        ("params:\n\tlr: 1", r"line 2: .*\\t"),
        ("epochs: 1\n---\nepochs: 2", "line 2: expected a single document"),
        ("params: &p {again: *p}", "alias inside of itself"),
        ("name: größe".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(read, text, message):
    with pytest.raises(rt.ConfigError, match=message):
        read(text)


@pytest.mark.parametrize("source", ["missing.yaml", ".", "", None, ["epochs"]])
def test_a_source_that_holds_no_settings_is_refused(source):
    with pytest.raises(rt.ConfigError, match=r"No such file|without settings.yaml|use a mapping"):
        rt.Trainer.from_config(source)


def test_nothing_that_the_settings_name_is_imported(read, tmp_path, monkeypatch):
    (tmp_path / "named_module.py").write_text("class Named: pass")
    monkeypatch.syspath_prepend(tmp_path)
    named = "{class_path: named_module.Named}"
    for text in (
        "params: {a: !!python/object/apply:named_module.Named []}",
        "loop: named_module.Named",
        f"callbacks: [{named}]",
        f"metrics: {{a: {named}}}",
        f"loggers: [{named}]",
        f"strategy: {named}",
        "strategy: {blocks: [named_module.Named]}",
    ):
        with pytest.raises(rt.ConfigError):
            read(text)
    expected = {"a": {"class_path": "named_module.Named"}}
    assert read(f"params: {{a: {named}}}").params == expected
    assert rt.Trainer.from_cli(["--params.a", named]).params == expected
    assert "named_module" not in sys.modules


def test_the_file_overrides_the_defaults_key_by_key(read):
    callback, params = rt.Callback(), {"lr": 1, "model": {"width": 8, "depth": 2}}
    trainer = read(
        """
        epochs: 5
        early_stopping: {patience: 4}
        checkpoints: {every: {steps: 9}, keep: {best: false}}
        strategy: {offload: true}
        loggers: {mlflow: {every_steps: 1}, csv: true}
        params: {model: {depth: 3}, new: 1}
        """,
        epochs=1,
        seed=7,
        early_stopping={"patience": 1, "warmup": 2},
        checkpoints=rt.Checkpoints(weights="trainable"),
        strategy=rt.FSDP((nn.Linear,)),
        loggers=[rt.MLflow(experiment="e"), rt.TensorBoard()],
        callbacks=[callback],
        params=params,
    )
    assert_built_as(
        trainer,
        epochs=5,
        seed=7,
        early_stopping=rt.EarlyStopping(patience=4, warmup=2),
        checkpoints=rt.Checkpoints(
            every=rt.Every(steps=9), keep=rt.KeepLast(2), weights="trainable"
        ),
        strategy=rt.FSDP((nn.Linear,), offload=True),
        loggers=[rt.MLflow(experiment="e", every_steps=1), rt.TensorBoard(), rt.CSV()],
        callbacks=[callback],
        params={"lr": 1, "model": {"width": 8, "depth": 3}, "new": 1},
    )
    assert params == {"lr": 1, "model": {"width": 8, "depth": 2}}


def test_a_mapping_may_hold_what_the_constructor_takes():
    settings = FULL | {"loop": lambda training: None, "metrics": {"one": lambda output: 1}}
    assert_built_as(rt.Trainer.from_config(settings), **settings)
    defaults = rt.Trainer()
    fields = {f.name: getattr(defaults, f.name) for f in dataclasses.fields(defaults) if f.init}
    assert rt.Trainer.from_config(fields) == defaults


def test_an_omegaconf_mapping_is_resolved():
    text = "{n: 2, run: {epochs: '${n}', loggers: [csv], early_stopping: {patience: '${n}'}, "
    config = OmegaConf.create(text + "params: {model: {sizes: ['${n}']}}}}")
    assert_built_as(
        rt.Trainer.from_config(config.run),
        epochs=2,
        loggers=[rt.CSV()],
        early_stopping=rt.EarlyStopping(patience=2),
        params={"model": {"sizes": [2]}},
    )
    with pytest.raises(rt.ConfigError, match=r"(?s)OmegaConf cannot resolve.*epochs"):
        rt.Trainer.from_config(OmegaConf.create({"epochs": "???"}))
