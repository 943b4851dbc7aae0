"""Tests that a run's name resumes the same job, and refuses any other before a file changes."""

import argparse
import json
import os
import sys
import time
from functools import partial

import helpers
import numpy as np
import pytest
import torch
from cases.job_identity import (
    assert_damaged_identity_is_refused,
    assert_other_settings_are_refused,
    assert_wrong_types_count_as_damage,
    sgd,
)
from job_variants import (
    VARIANTS,
    Wrapped,
    assert_only_the_same_job_resumes,
    assert_workers_record_the_identity,
    configured,
    job,
    l1,
    loader,
    mlp,
    rows,
    weighted,
)
from torch import nn
from torch.utils import data as td

import raytrainer as rt
from raytrainer.identity.comparison import facts_match, fingerprint_values


@pytest.mark.parametrize("variant", ["step", "frozen base", "tensors"])
def test_different_job_is_refused_with_the_difference(trainer, variant):
    """tests/system/exhaustive asserts this refusal for every variant."""
    make_job, message = VARIANTS[variant]
    trainer(name="r").fit(*make_job(0))
    with pytest.raises(rt.ConfigError, match=message):
        trainer(name="r", epochs=2).fit(*make_job(1))


@pytest.mark.parametrize(("variant", "end"), [("stream's seed", "stopped"), ("hook", "finished")])
def test_same_job_resumes_after_a_refusal(trainer, tmp_path, variant, end):
    """tests/system/exhaustive runs every variant with every end."""
    assert_only_the_same_job_resumes(trainer, tmp_path, variant, end)


@pytest.mark.parametrize("variant", ["activation", "shards"])
def test_workers_record_the_identity(trainer, tmp_path, variant):
    assert_workers_record_the_identity(trainer, tmp_path, variant)


@pytest.mark.parametrize(
    ("settings", "fields", "message"),
    [
        ({"params": {"fold": 2}}, {}, "params.fold was 1, and is now 2"),
        ({}, {"optimizer": sgd(0.01)}, "optimizer.lr was 0.1, and is now 0.01"),
    ],
)
def test_finished_run_is_not_returned_for_other_settings(
    trainer, tmp_path, settings, fields, message
):
    assert_other_settings_are_refused(trainer, tmp_path, settings, fields, message)


def test_finished_run_is_not_returned_for_one_more_validation_set(trainer):
    trainer(name="r").fit(*job(valid={name: loader() for name in "ab"}))
    with pytest.raises(rt.ConfigError, match="list of validation sets"):
        trainer(name="r").fit(*job(valid={name: loader() for name in "abc"}))


def test_early_stopped_or_checkpointless_run_counts_as_finished(trainer):
    def fit(epochs, fold):
        run_trainer = trainer(name="a", epochs=epochs, params={"fold": fold})
        run_trainer.early_stopping = rt.EarlyStopping(patience=1)
        return run_trainer.fit(*job(valid_step=helpers.scripted([1.0, 2.0])))

    assert fit(5, 1).status == fit(9, 1).status == "early_stopped"
    with pytest.raises(rt.ConfigError, match="fold was 1"):
        fit(9, 2)
    for _ in range(2):
        trainer(name="b", checkpoints=None).fit(*job())
    with pytest.raises(rt.ConfigError, match="step differs"):
        trainer(name="b", checkpoints=None).fit(*job(step=l1))


def test_setting_changes_are_recorded_by_step_and_earlier_stages_can_be_rerun(trainer, tmp_path):
    for _ in range(2):
        for epochs, lr in ((1, 0.1), (2, 0.1), (3, 0.01)):
            trainer(name="r", epochs=epochs).fit(*job(optimizer=sgd(lr)))
    first, *later = json.loads((tmp_path / "runs/r/job.json").read_text())["settings"]
    assert (first["step"], first["values"]["optimizer.lr"]) == (0, 0.1)
    assert later == [
        {"step": 3, "values": {"epochs": 2}},
        {"step": 6, "values": {"epochs": 3, "optimizer.lr": 0.01}},
    ]
    log = (tmp_path / "runs/r/experiment.log").read_text()
    assert "Changed after step 6" in log
    with pytest.raises(rt.ConfigError, match=r"lr was 0\.01"):
        trainer(name="r", epochs=3).fit(*job(optimizer=sgd(0.1)))


def test_data_that_differs_only_by_rounding_is_the_same(trainer):
    def fit(epochs, change):
        inputs, targets = rows().tensors
        trainer(name="r", epochs=epochs).fit(
            *job(loader(td.TensorDataset(change(inputs), targets)))
        )

    fit(1, lambda inputs: inputs)
    fit(2, lambda inputs: inputs.nextafter(torch.tensor(9.0)))
    with pytest.raises(rt.ConfigError, match="set of rows"):
        fit(3, lambda inputs: inputs.index_fill(0, torch.tensor([13]), 0.0))


def test_data_with_unseeded_noise_in_every_field_resumes(trainer):
    class Random(Wrapped):
        def __getitem__(self, index):
            return [field + os.urandom(1)[0] + time.time() % 1 for field in self._rows[index]]

    for epochs in (1, 2):
        assert trainer(name="r", epochs=epochs).fit(*job(loader(Random(1)))).epochs == epochs


def test_objects_that_training_has_changed_are_the_same_job(trainer):
    model, config, data = mlp(), {"weight": 1.0}, Wrapped(1)

    class Annealing(rt.Callback):
        def on_epoch_end(self, context):
            model[2].p, config["weight"] = 0.1 * context.epoch, 0.5**context.epoch
            data._noise = lambda: np.float32(config["weight"])

    arguments = job(loader(data), model=model, step=configured(config))
    for epochs in (1, 2, 3):
        result = trainer(name="r", epochs=epochs, callbacks=[Annealing()]).fit(*arguments)
        assert result.epochs == epochs
    config["weight"] = 7
    with pytest.raises(rt.ConfigError, match=r"weight was 1\.0, and is now 7"):
        trainer(name="r", epochs=4).fit(*arguments)


def test_settings_that_the_step_does_not_read_may_change(trainer):
    def fit(epochs, token):
        options = argparse.Namespace(weight=2, epochs=epochs, device="cpu", hf_token=token)

        def step(model, batch):
            weight = options.weight * bool(options.hf_token)
            return weighted(model.to(options.device), batch, weight)

        return trainer(name="r", epochs=options.epochs).fit(*job(step=step))

    fit(1, "the-first-secret")
    assert fit(2, "the-second-secret").epochs == 2


def failing_step(model, batch):
    """Raise an IndexError from step 5 on."""
    return helpers.mse(model, batch) if rt.context().step < 5 else batch[2]


@pytest.mark.parametrize("workers", [0, 2])
def test_step_that_failed_may_be_fixed_once(trainer, workers):
    named_trainer = partial(trainer, name="r", workers=workers)
    with pytest.raises(rt.TrainingError):
        named_trainer(epochs=2).fit(*job(step=failing_step))
    with pytest.raises(rt.ConfigError, match="set of rows"):
        named_trainer(epochs=2).fit(*job(loader(rows(2))))
    helpers.assert_close(
        named_trainer(epochs=2).fit(*job()).model, helpers.plain_loop(loader(), model=mlp, epochs=2)
    )
    with pytest.raises(rt.ConfigError, match="step differs"):
        named_trainer(epochs=3).fit(*job(step=l1))


def test_failed_last_validation_may_be_fixed(trainer):
    with pytest.raises(rt.TrainingError):
        trainer(name="r", max_steps=3).fit(*job(valid_step=lambda model, batch: batch[2]))
    for _ in range(2):
        assert "valid/loss" in trainer(name="r", max_steps=3).fit(*job()).history[-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_callback_failure_does_not_allow_another_step(trainer, workers):
    named_trainer = partial(trainer, name="r", workers=workers)
    with pytest.raises(rt.TrainingError):
        named_trainer(callbacks=[helpers.At(2, lambda context: 1 / 0)]).fit(*job())
    with pytest.raises(rt.ConfigError, match="step differs"):
        named_trainer().fit(*job(step=l1))


def test_name_is_free_if_its_run_failed_before_any_result(trainer):
    with pytest.raises(rt.TrainingError):
        trainer(name="r").fit(*job(model=lambda: nn.Linear(5, 2)))
    assert trainer(name="r").fit(*job(loader(rows(2)))).status == "completed"


def test_branch_is_tied_to_its_source(trainer, tmp_path):
    one, other = (trainer().fit(*job(optimizer=sgd(lr))).path for lr in (0.1, 0.2))
    trainer(name="r", epochs=2).fit(*job(), resume_from=one)
    with pytest.raises(rt.ConfigError, match="resume_from was step 3"):
        trainer(name="r", epochs=3).fit(*job(), resume_from=other)
    with pytest.raises(rt.ConfigError, match="is now not given"):
        trainer(name="r", epochs=2).fit(*job())
    for epochs, source in enumerate([one, None, tmp_path / "runs/r", tmp_path / "gone"], 3):
        assert trainer(name="r", epochs=epochs).fit(*job(), resume_from=source).epochs == epochs


def test_if_exists_resume_hands_the_run_to_another_job(trainer, tmp_path):
    first = trainer(name="r").fit(*job())
    other = job(loader(rows(2, 32)), step=l1)
    expected = helpers.plain_loop(other[1], model=lambda: first.model, step=l1, optimizer=sgd(0.1))
    other[0].optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0)
    helpers.assert_close(
        trainer(name="r", epochs=2, if_exists="resume").fit(*other).model, expected
    )
    assert "step differs" in (tmp_path / "runs/r/experiment.log").read_text()
    assert trainer(name="r", epochs=3).fit(*other).steps == 11
    with pytest.raises(rt.ConfigError, match="step differs"):
        trainer(name="r", epochs=4).fit(*job())


def test_returning_a_finished_run_keeps_its_identity(trainer):
    trainer(name="r").fit(*job())
    trainer(name="r", if_exists="resume").fit(*job(step=l1))
    with pytest.raises(rt.ConfigError, match="step differs"):
        trainer(name="r").fit(*job(step=l1))


def test_run_without_an_identity_resumes_with_any_job_and_records_it(trainer, tmp_path):
    trainer(name="r").fit(*job())
    (tmp_path / "runs/r/job.json").unlink()
    assert trainer(name="r", epochs=2).fit(*job(step=l1)).epochs == 2
    with pytest.raises(rt.ConfigError, match="step differs"):
        trainer(name="r", epochs=3).fit(*job())


@pytest.mark.parametrize("content", ['{"identity": {"co'])
def test_damaged_identity_resumes_only_with_if_exists_resume(trainer, tmp_path, content):
    assert_damaged_identity_is_refused(trainer, tmp_path, content)


@pytest.mark.parametrize("wrong", [{"identity": {"model": 3}}])
def test_job_file_with_wrong_types_counts_as_damaged(trainer, tmp_path, wrong):
    assert_wrong_types_count_as_damage(trainer, tmp_path, wrong)


def test_identity_stores_no_user_text(trainer, tmp_path):
    prompt = "private-words"

    def step(model, batch):
        return weighted(model, [batch["x"], batch["y"]], len(prompt))

    class Texts(Wrapped):
        def __getitem__(self, index):
            return dict(zip("xy", self._rows[index], strict=True), private_key="private-sample")

    data = loader(Texts(1))
    trainer(name="r").fit(helpers.learner(step=step), data)
    assert b"private" not in helpers.stored_bytes(tmp_path)


def test_module_that_the_step_imports_is_part_of_the_identity(trainer, tmp_path, monkeypatch):
    def step(model, batch):
        from own_losses import loss

        return loss(model(batch[0]) - batch[1])

    def fit(epochs, power):
        (tmp_path / f"{power}").mkdir(exist_ok=True)
        (tmp_path / f"{power}/own_losses.py").write_text(f"loss = lambda x: x.pow({power}).mean()")
        monkeypatch.syspath_prepend(tmp_path / f"{power}")
        monkeypatch.delitem(sys.modules, "own_losses", raising=False)
        trainer(name="r", epochs=epochs).fit(*job(step=step))

    fit(1, 2)
    fit(2, 2)
    with pytest.raises(rt.ConfigError, match=r"own_losses\.loss differs"):
        fit(3, 4)


def test_large_table_is_compared_in_every_column():
    table = torch.ones(64, 100)
    for column in range(4):
        other = table.index_fill(1, torch.tensor([column]), 0.0)
        assert not facts_match(fingerprint_values([table], 4000), fingerprint_values([other], 4000))


class Numbering(Wrapped):
    """Numbers its labels in the order in which they are first read."""

    def __init__(self):
        super().__init__(1)
        self.numbers = {}

    def __getitem__(self, index):
        inputs, targets = self._rows[index]
        return inputs, targets * self.numbers.setdefault(index * 7 % 10, len(self.numbers))


class Consuming(Wrapped):
    """Returns the next row on each read, whatever the index."""

    def __init__(self):
        super().__init__(1)
        self.indices = iter(range(24))

    def __getitem__(self, index):
        return self._rows[next(self.indices)]


@pytest.mark.parametrize("dataset_class", [Numbering, Consuming])
def test_fingerprinting_the_data_does_not_change_the_result(trainer, dataset_class):
    result = trainer(name="r").fit(helpers.learner(), loader(td.Subset(dataset_class(), range(24))))
    helpers.assert_close(result.model, helpers.plain_loop(loader(dataset_class())))
