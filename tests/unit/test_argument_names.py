"""Tests that a wrong argument, such as another trainer's, gets an error that names the fix."""

import dataclasses
import inspect
import re

import helpers
import pytest

import raytrainer as rt


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("max_epochs", "Use epochs"),
        ("num_train_epochs", "Use epochs"),
        ("epoch", "Did you mean epochs?"),
        ("Workers", "Did you mean workers?"),
        ("earlystopping", "Did you mean early_stopping?"),
        ("precision", "Learner(precision=...)"),
        ("precison", "Learner(precision=...)"),
        ("gradient_clip_val", "Learner(clip_norm=...)"),
        ("gradient_accumulation_steps", "Learner(grad_accumulation=...)"),
        ("devices", "Use workers"),
        ("num_workers", "DataLoader"),
        ("batch_size", "DataLoader"),
        ("learning_rate", "optimizer"),
        ("patience", "EarlyStopping"),
        ("resume_from", "fit(resume_from=...)"),
        ("xyzzy", "storage_path"),
    ],
)
def test_the_trainer_names_the_fix_for_an_unknown_argument(name, fix):
    with pytest.raises(rt.ConfigError, match=f"Trainer has no setting '{name}'.*{re.escape(fix)}"):
        rt.Trainer(**{name: 3})


@pytest.mark.parametrize(
    ("make", "name", "fix"),
    [
        (helpers.learner, "epochs", "Trainer(epochs=...)"),
        (helpers.learner, "max_epochs", "Trainer(epochs=...)"),
        (helpers.learner, "metrics", "Trainer(metrics=...)"),
        (helpers.learner, "max_grad_norm", "Use clip_norm"),
        (helpers.learner, "validation_step", "Use valid_step"),
        (helpers.learner, "optimiser", "Did you mean optimizer?"),
        (rt.EarlyStopping, "monitor", "Use metric"),
        (rt.EarlyStopping, "patients", "Did you mean patience?"),
        (rt.Checkpoints, "save_top_k", "KeepBest"),
        (rt.Every, "step", "Did you mean steps?"),
        (rt.FSDP, "cpu_offload", "offload"),
        (rt.MLflow, "experiment_name", "experiment"),
    ],
)
def test_the_learner_and_the_options_name_the_fix(make, name, fix):
    with pytest.raises(rt.ConfigError, match=f"no setting '{name}'.*{re.escape(fix)}"):
        make(**{name: 3})


def test_all_unknown_arguments_are_named_at_once():
    with pytest.raises(rt.ConfigError, match=r"(?s)Use epochs.*Use workers"):
        rt.Trainer(max_epochs=3, seed=1, devices=2)


def test_missing_and_positional_arguments_are_config_errors():
    with pytest.raises(rt.ConfigError, match=r"EarlyStopping.*missing.*patience"):
        rt.EarlyStopping()
    with pytest.raises(rt.ConfigError, match=r"Learner.*by name, as in model="):
        rt.Learner(helpers.linear())


def test_every_argument_of_lightning_and_transformers_has_advice_that_is_no_guess():
    from lightning.pytorch import Trainer
    from transformers import TrainingArguments

    names = {*inspect.signature(Trainer).parameters, *TrainingArguments.__dataclass_fields__}
    for name in names - {field.name for field in dataclasses.fields(rt.Trainer)}:
        with pytest.raises(rt.ConfigError) as caught:
            rt.Trainer(**{name: 1})
        assert not re.search("Did you mean|Its settings are", str(caught.value))


@pytest.mark.parametrize(
    ("make", "name", "value", "fix"),
    [
        (rt.Trainer, "early_stopping", {"patience": 2}, "rt.EarlyStopping("),
        (rt.Trainer, "early_stopping", 2, "rt.EarlyStopping("),
        (rt.Trainer, "early_stopping", rt.EarlyStopping, "rt.EarlyStopping("),
        (rt.Trainer, "checkpoints", {"weights": "all"}, "rt.Checkpoints("),
        (rt.Trainer, "recovery", {"max_failures": 2}, "rt.Recovery("),
        (rt.Trainer, "validate_every", {"steps": 2}, "rt.Every("),
        (rt.Trainer, "strategy", {"offload": True}, "rt.FSDP("),
        (rt.Trainer, "loggers", {"mlflow": {}}, "rt.MLflow("),
        (rt.Trainer, "loggers", [{"mlflow": {}}], "rt.MLflow("),
        (rt.Trainer, "workers", {"num_workers": 2}, "ScalingConfig"),
        (rt.Trainer, "profile", {"start": 2, "stop": 4}, "range("),
        (rt.Checkpoints, "every", {"steps": 2}, "Every"),
        (rt.Checkpoints, "keep", {"last": 2}, "rt.KeepLast("),
        (rt.Checkpoints, "keep", [{"last": 2}], "rt.KeepLast("),
        (helpers.learner, "ema", {"decay": 0.9}, "rt.EMA("),
        (helpers.learner, "on_spike", {"sigmas": 3}, "rt.SkipSpikes("),
    ],
)
def test_a_dict_in_place_of_an_option_names_its_class(make, name, value, fix):
    with pytest.raises(rt.ConfigError, match=f"{name}=.*{re.escape(fix)}"):
        make(**{name: value})
