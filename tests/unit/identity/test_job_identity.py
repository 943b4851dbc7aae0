"""A name resumes the same job, and refuses any other before anything is written."""

import argparse
import itertools
import json
import os
import shutil
import sys
import time
from functools import partial

import helpers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data as td

import raytrainer as rt
from raytrainer.identity.facts import facts_match, fingerprint_values


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows(seed=1, samples=24):
    generator = torch.Generator().manual_seed(seed)
    return td.TensorDataset(*(torch.randn(samples, n, generator=generator) for n in (4, 2)))


def loader(dataset=None, **options):
    return td.DataLoader(rows() if dataset is None else dataset, 8, **options)


class Wrapped(td.Dataset):
    def __init__(self, seed, noise=lambda: 0.0):
        self._rows, self._noise = rows(seed), noise

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        inputs, targets = self._rows[index]
        return inputs + self._noise(), targets


class Stream(td.IterableDataset):
    def __init__(self, seed):
        self._rows = rows(seed)

    def __iter__(self):
        return iter(self._rows)


def shards(seed):
    return rt.Shards(lambda shard: list(loader(rows(seed)))[shard.rank :: shard.world_size])


def fold(number):
    return [index for index in range(24) if index // 8 != number]


class Choosing(td.Sampler):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)


def mlp(activation=nn.ReLU, dropout=0.0):
    return nn.Sequential(nn.Linear(4, 8), activation(), nn.Dropout(dropout), nn.Linear(8, 2))


def functional_model(activation):
    class Net(nn.Linear):
        def forward(self, inputs):
            return self.finish(super().forward(inputs))

        def finish(self, hidden):
            return activation(hidden)

    return Net(4, 2)


class Scaled(nn.Linear):
    def __init__(self, **options):
        super().__init__(4, 2)
        self.options = argparse.Namespace(**options)

    def forward(self, inputs):
        return super().forward(inputs) * self.options.scale


def l1(model, batch):
    return F.l1_loss(model(batch[0]), batch[1])


def with_loss(loss):
    return lambda model, batch: loss(model(batch[0]), batch[1])


def weighted(model, batch, weight):
    return (weight * (model(batch[0]) - batch[1]) ** 2).mean()


def configured(config):
    return lambda model, batch: weighted(model, batch, config["weight"])


class Objective:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, model, batch):
        return weighted(model, batch, self.weight)


def teacher(seed):
    torch.manual_seed(seed)
    return {"teacher": helpers.linear()}


def standardising(scale):
    return lambda samples: [scale * each for each in td.default_collate(samples)]


def with_options(options):
    return lambda model, batch: F.huber_loss(model(batch[0]), batch[1], **options)


def with_terms(weights):
    def step(model, batch):
        terms, result = {"mse": helpers.mse(model, batch).loss, "other": 0}, rt.Output()
        terms[next(reversed(weights))] = l1(model, batch)
        result.weights = None
        result.loss = sum(weights.get(name, 0) * term for name, term in terms.items())
        return result

    return step


def probe(value):
    model = mlp()
    nn.init.constant_(model[0].requires_grad_(False).weight, value)
    return model


class Weighing(nn.Linear):
    def __init__(self, weight, mask):
        super().__init__(4, 2)
        self.loss, self.mask = nn.CrossEntropyLoss(torch.tensor([1.0, weight])), torch.tensor(mask)

    def forward(self, inputs):
        return super().forward(inputs) * self.mask


def hooked(factor):
    model = mlp()
    model.register_forward_hook(lambda module, inputs, output: output * factor)
    return model


def job(train=None, valid=None, **fields):
    data = (loader() if each is None else each for each in (train, valid))
    return helpers.learner(**{"model": mlp, **fields}), *data


# Each makes one job from 0 and another from 1, with words that the refusal must have.
OTHERS = {
    "step": (lambda n: job(step=[helpers.mse, l1][n]), "step differs"),
    "closure": (lambda n: job(step=with_loss([F.mse_loss, F.l1_loss][n])), "step.loss"),
    "criterion": (lambda n: job(step=with_loss(nn.HuberLoss(delta=1.0 + n))), "delta was 1.0"),
    "partial": (lambda n: job(step=partial(weighted, weight=1 + n)), "weight was 1, and is now 2"),
    "tensor": (lambda n: job(step=partial(weighted, weight=torch.tensor([1.0, n]))), "weight"),
    "config": (lambda n: job(step=configured({"weight": 1 + n})), "config.weight was 1"),
    "object": (lambda n: job(step=Objective(1 + n)), "step.weight was 1"),
    "added key": (lambda n: job(step=with_options([{}, {"delta": 2.0}][n])), r"options\[keys\]"),
    "unnamed key": (lambda n: job(step=with_terms({"mse": 1, "l1": n})), "step.weights"),
    "frozen base": (lambda n: job(model=partial(probe, n)), "frozen weights"),
    "class weights": (lambda n: job(model=partial(Weighing, n, 1.0)), "CrossEntropyLoss.buffers"),
    "mask": (lambda n: job(model=partial(Weighing, 1, 1.0 + n)), "Weighing.mask"),
    "hook": (lambda n: job(model=partial(hooked, 1 + n)), r"hooks\[0\].factor"),
    "valid_step": (lambda n: job(valid_step=[helpers.mse, l1][n]), "valid_step differs"),
    "activation": (lambda n: job(model=partial(mlp, [nn.ReLU, nn.Tanh][n])), "ReLU.*now Tanh"),
    "dropout": (lambda n: job(model=partial(mlp, dropout=n / 2)), "Dropout.p was 0.0"),
    "forward": (lambda n: job(model=partial(functional_model, [F.relu, F.gelu][n])), "finish"),
    "option": (lambda n: job(model=lambda: Scaled(scale=1 + n)), "options.scale was 1"),
    "frozen": (lambda n: job(frozen=teacher(n)), "teacher.*weights differs"),
    "tensors": (lambda n: job(loader(rows(n))), "train: the set of rows"),
    "dataset": (lambda n: job(loader(Wrapped(n))), "train: field 0 of the samples"),
    "processes": (lambda n: job(loader(Wrapped(n), num_workers=1)), "train: field 0"),
    "noisy": (lambda n: job(loader(Wrapped(n, lambda: time.time() % 1))), r"\(train: field 1"),
    "subset": (lambda n: job(loader(td.Subset(rows(), fold(n)))), "choice of rows"),
    "sampler": (lambda n: job(loader(sampler=td.SubsetRandomSampler(fold(n)))), "choice of rows"),
    "own sampler": (lambda n: job(loader(sampler=Choosing(fold(1 + n)))), "choice of rows"),
    "array": (lambda n: job(loader(sampler=np.array(fold(1 + n)))), "choice of rows"),
    "collate": (lambda n: job(loader(collate_fn=standardising(1 + n))), "collated samples"),
    "stream": (lambda n: job(loader(Stream(n))), "train"),
    "stream's seed": (lambda n: job(loader(Counting(n))), "train"),
    "shards": (lambda n: job(shards(n)), "train"),
    "valid": (lambda n: job(valid=loader(rows(n))), "valid: the set of rows"),
    "valid stream": (lambda n: job(valid=loader(Stream(n))), "valid: the first batch"),
    "valid sets": (lambda n: job(valid={"ab"[n]: loader()}), "valid/a: this set"),
}


@pytest.mark.parametrize("end", ["stopped", "finished", "extended"])
@pytest.mark.parametrize("kind", OTHERS)
def test_another_job_is_refused_and_the_same_job_goes_on(trainer, tmp_path, kind, end):
    make, words = OTHERS[kind]
    stop = [helpers.stop_at(4)] if end == "stopped" else []
    trainer(name="r", epochs=1 if end == "extended" else 3, callbacks=stop).fit(*make(0))
    before = contents(tmp_path)
    with pytest.raises(rt.ConfigError, match=words) as raised:
        trainer(name="r", epochs=3).fit(*make(1))
    assert contents(tmp_path) == before
    assert all(way in str(raised.value) for way in ("name", '"restart"', '"resume"'))
    resumed = trainer(name="r", epochs=3).fit(*make(0))
    assert resumed.epochs == 3
    if kind != "noisy":
        helpers.assert_same_bits(resumed.model, trainer(epochs=3).fit(*make(0)).model)


@pytest.mark.parametrize("kind", ["activation", "dataset", "shards", "valid stream"])
def test_workers_on_ray_know_the_job_too(trainer, tmp_path, kind):
    make, words = OTHERS[kind]
    trainer(name="r", workers=2).fit(*make(0))
    before = contents(tmp_path)
    with pytest.raises(rt.ConfigError, match=words):
        trainer(name="r", workers=2).fit(*make(1))
    assert contents(tmp_path) == before
    assert trainer(name="r", epochs=2).fit(*make(0)).epochs == 2


def sgd(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr)


def lambda_schedule(factor):
    return lambda optimizer, total: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: factor)


@pytest.mark.parametrize(
    ("settings", "fields", "words"),
    [
        ({"params": {"fold": 2}}, {}, "params.fold was 1, and is now 2"),
        ({"params": {"fold": 1, "new": 1}}, {}, "params.new was unset"),
        ({"epochs": 1}, {}, "epochs was 2, and is now 1"),
        ({}, {"optimizer": sgd(0.01)}, "optimizer.lr was 0.1, and is now 0.01"),
        ({}, {"scheduler": lambda_schedule(0.5)}, "factor was 1.0, and is now 0.5"),
        ({}, {"optimizer": lambda model: sgd(0.1)(model[3])}, "optimized parameters"),
        ({}, {"clip_norm": 1.0}, "clip_norm was None"),
        ({}, {"train": loader(shuffle=True)}, "SequentialSampler, and is now RandomSampler"),
    ],
)
def test_a_finished_run_is_not_returned_for_other_settings(
    trainer, tmp_path, settings, fields, words
):
    def fit(settings, fields):
        own = trainer(**{"name": "r", "epochs": 2, "params": {"fold": 1}} | settings)
        return own.fit(*job(**{"optimizer": sgd(0.1), "scheduler": lambda_schedule(1.0)} | fields))

    first, before = fit({}, {}), contents(tmp_path)
    with pytest.raises(rt.ConfigError, match=words):
        fit(settings, fields)
    assert contents(tmp_path) == before
    helpers.assert_same_bits(fit({"if_exists": "resume"} | settings, fields).model, first.model)
    helpers.assert_same_bits(fit({"threads": 1}, {"micro_batch_size": 4}).model, first.model)
    assert fit(settings | {"epochs": 3}, fields).epochs == 3


def test_a_finished_run_is_not_returned_for_one_more_validation_set(trainer):
    trainer(name="r").fit(*job(valid={name: loader() for name in "ab"}))
    with pytest.raises(rt.ConfigError, match="list of validation sets"):
        trainer(name="r").fit(*job(valid={name: loader() for name in "abc"}))


def test_a_run_that_stopped_early_or_kept_no_checkpoint_is_over_too(trainer):
    def stopping(epochs, fold):
        own = trainer(name="a", epochs=epochs, params={"fold": fold})
        own.early_stopping = rt.EarlyStopping(patience=1)
        return own.fit(*job(valid_step=helpers.scripted([1.0, 2.0])))

    assert stopping(5, 1).status == stopping(9, 1).status == "early_stopped"
    with pytest.raises(rt.ConfigError, match="fold was 1"):
        stopping(9, 2)
    for _ in range(2):
        trainer(name="b", checkpoints=None).fit(*job())
    with pytest.raises(rt.ConfigError, match="step differs"):
        trainer(name="b", checkpoints=None).fit(*job(step=l1))


def test_each_change_is_recorded_with_its_step_and_stages_can_be_called_again(trainer, tmp_path):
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


SCRIPT = '''
import sys, time, torch, raytrainer as rt
from torch.utils.data import DataLoader, Dataset

BEGAN, FOLDER, STOP = time.time(), sys.argv[1], int(sys.argv[2])
losses = []

class Rows(Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return {"x": torch.full((4,), index / 24), "file": f"{FOLDER}/{index}.png"}

class Net(torch.nn.Linear):
    def forward(self, x):
        # COMMENT
        return super().forward(x).tanh()

def step(model, batch):
    """DOCSTRING"""
    loss = model(batch["x"]).pow(2).mean()  # COMMENT
    losses.append(loss.item())
    print(FOLDER, time.time() - BEGAN)
    if rt.context().step == STOP:
        rt.context().stop("preempted")
    return loss

torch.seed()
learner = rt.Learner(
    model=Net(4, 2), step=step, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1)
)
trainer = rt.Trainer(name="r", epochs=2, workers=0, loggers=[], progress="none")
result = trainer.fit(learner, DataLoader(Rows(), 8))
print("ENDED", result.status, len(losses))
'''


def test_a_script_resumes_from_another_folder_with_other_comments_and_initial_weights(tmp_path):
    def run(script, folder, stop):
        output = helpers.python(script, folder, stop, cwd=folder).communicate()[0]
        return output.partition("ENDED ")[2].strip() or output

    (tmp_path / "here").mkdir()
    assert run(SCRIPT, tmp_path / "here", 2) == "interrupted 2"
    shutil.move(tmp_path / "here", tmp_path / "there")
    edited = SCRIPT.replace("# COMMENT", "# Two\n\n# lines").replace('"""DOCSTRING"""', "")
    assert run(edited, tmp_path / "there", 0) == "completed 4"


def test_data_that_another_machine_rounds_differently_is_the_same(trainer):
    def fit(epochs, change):
        inputs, targets = rows().tensors
        trainer(name="r", epochs=epochs).fit(
            *job(loader(td.TensorDataset(change(inputs), targets)))
        )

    fit(1, lambda inputs: inputs)
    fit(2, lambda inputs: inputs.nextafter(torch.tensor(9.0)))
    with pytest.raises(rt.ConfigError, match="set of rows"):
        fit(3, lambda inputs: inputs.index_fill(0, torch.tensor([13]), 0.0))


def test_data_with_unseeded_noise_in_every_field_still_resumes(trainer):
    class Random(Wrapped):
        def __getitem__(self, index):
            return [each + os.urandom(1)[0] + time.time() % 1 for each in self._rows[index]]

    for epochs in (1, 2):
        assert trainer(name="r", epochs=epochs).fit(*job(loader(Random(1)))).epochs == epochs


def test_objects_that_the_training_has_changed_are_still_the_same_job(trainer):
    model, config, data = mlp(), {"weight": 1.0}, Wrapped(1)

    class Annealing(rt.Callback):
        def on_epoch_end(self, context):
            model[2].p, config["weight"] = 0.1 * context.epoch, 0.5**context.epoch
            data._noise = lambda: np.float32(config["weight"])

    given = job(loader(data), model=model, step=configured(config))
    for epochs in (1, 2, 3):
        assert (
            trainer(name="r", epochs=epochs, callbacks=[Annealing()]).fit(*given).epochs == epochs
        )
    config["weight"] = 7
    with pytest.raises(rt.ConfigError, match=r"weight was 1\.0, and is now 7"):
        trainer(name="r", epochs=4).fit(*given)


def test_settings_beside_those_that_the_step_reads_may_change(trainer):
    def fit(epochs, token):
        options = argparse.Namespace(weight=2, epochs=epochs, device="cpu", hf_token=token)

        def step(model, batch):
            weight = options.weight * bool(options.hf_token)
            return weighted(model.to(options.device), batch, weight)

        return trainer(name="r", epochs=options.epochs).fit(*job(step=step))

    fit(1, "the-first-secret")
    assert fit(2, "the-second-secret").epochs == 2


def failing(model, batch):
    return helpers.mse(model, batch) if rt.context().step < 5 else batch[2]


@pytest.mark.parametrize("workers", [0, 2])
def test_code_that_failed_may_be_mended_once(trainer, workers):
    own = partial(trainer, name="r", workers=workers)
    with pytest.raises(rt.TrainingError):
        own(epochs=2).fit(*job(step=failing))
    with pytest.raises(rt.ConfigError, match="set of rows"):
        own(epochs=2).fit(*job(loader(rows(2))))
    helpers.assert_close(
        own(epochs=2).fit(*job()).model, helpers.plain_loop(loader(), model=mlp, epochs=2)
    )
    with pytest.raises(rt.ConfigError, match="step differs"):
        own(epochs=3).fit(*job(step=l1))


def test_the_last_validation_may_be_mended(trainer):
    with pytest.raises(rt.TrainingError):
        trainer(name="r", max_steps=3).fit(*job(valid_step=lambda model, batch: batch[2]))
    for _ in range(2):
        assert "valid/loss" in trainer(name="r", max_steps=3).fit(*job()).history[-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_callbacks_failure_lets_no_other_step_in(trainer, workers):
    own = partial(trainer, name="r", workers=workers)
    with pytest.raises(rt.TrainingError):
        own(callbacks=[helpers.At(2, lambda context: 1 / 0)]).fit(*job())
    with pytest.raises(rt.ConfigError, match="step differs"):
        own().fit(*job(step=l1))


def test_a_name_is_free_if_its_run_failed_before_any_result(trainer):
    with pytest.raises(rt.TrainingError):
        trainer(name="r").fit(*job(model=lambda: nn.Linear(5, 2)))
    assert trainer(name="r").fit(*job(loader(rows(2)))).status == "completed"


def test_a_branch_belongs_to_its_source(trainer, tmp_path):
    one, other = (trainer().fit(*job(optimizer=sgd(lr))).path for lr in (0.1, 0.2))
    trainer(name="r", epochs=2).fit(*job(), resume_from=one)
    with pytest.raises(rt.ConfigError, match="resume_from was step 3"):
        trainer(name="r", epochs=3).fit(*job(), resume_from=other)
    with pytest.raises(rt.ConfigError, match="is now not given"):
        trainer(name="r", epochs=2).fit(*job())
    for epochs, source in enumerate([one, None, tmp_path / "runs/r", tmp_path / "gone"], 3):
        assert trainer(name="r", epochs=epochs).fit(*job(), resume_from=source).epochs == epochs


def test_resume_goes_on_with_another_job_which_then_owns_the_run(trainer, tmp_path):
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


def test_taking_a_finished_run_as_it_is_does_not_make_it_another_jobs(trainer):
    trainer(name="r").fit(*job())
    trainer(name="r", if_exists="resume").fit(*job(step=l1))
    with pytest.raises(rt.ConfigError, match="step differs"):
        trainer(name="r").fit(*job(step=l1))


def test_a_run_without_an_identity_resumes_with_any_step_and_then_has_one(trainer, tmp_path):
    trainer(name="r").fit(*job())
    (tmp_path / "runs/r/job.json").unlink()
    assert trainer(name="r", epochs=2).fit(*job(step=l1)).epochs == 2
    with pytest.raises(rt.ConfigError, match="step differs"):
        trainer(name="r", epochs=3).fit(*job())


@pytest.mark.parametrize("content", ["", '{"identity": {"co', "[]", "{}", '{"identity": 3}'])
def test_a_run_whose_identity_is_damaged_resumes_only_if_asked_to(trainer, tmp_path, content):
    trainer(name="r").fit(*job())
    (tmp_path / "runs/r/job.json").write_text(content)
    before = contents(tmp_path)
    with pytest.raises(rt.ConfigError, match=r'job\.json.*if_exists="resume"'):
        trainer(name="r", epochs=2).fit(*job(step=l1))
    assert contents(tmp_path) == before
    assert trainer(name="r", epochs=2, if_exists="resume").fit(*job()).epochs == 2
    assert [path.read_text() for path in tmp_path.glob("runs/r/damaged/*")] == [content]
    with pytest.raises(rt.ConfigError, match="step differs"):
        trainer(name="r", epochs=3).fit(*job(step=l1))


@pytest.mark.parametrize(
    "wrong",
    [
        {"identity": {"model": 3}},
        {"identity": {"train": {"the set of rows": {"sha256": "0", "sums": "x", "norm": 1}}}},
        {"identity": {"train": {"the set of rows": {"sha256": "0", "sums": [1, 2, 3]}}}},
        {"settings": [3]},
        {"settings": [{"step": "0", "values": {}}]},
        {"settings": [{"step": 0, "values": []}]},
    ],
)
def test_a_job_file_with_values_of_the_wrong_type_counts_as_damaged(trainer, tmp_path, wrong):
    trainer(name="r").fit(*job())
    path = tmp_path / "runs/r/job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | wrong))
    with pytest.raises(rt.ConfigError, match=r'job\.json is damaged.*if_exists="resume"'):
        trainer(name="r", epochs=2).fit(*job())
    assert trainer(name="r", epochs=2, if_exists="resume").fit(*job()).epochs == 2


def test_the_identity_holds_no_text_of_the_users(trainer, tmp_path):
    prompt = "private-words"

    def step(model, batch):
        return weighted(model, [batch["x"], batch["y"]], len(prompt))

    class Texts(Wrapped):
        def __getitem__(self, index):
            return dict(zip("xy", self._rows[index], strict=True), private_key="private-sample")

    data = loader(Texts(1))
    trainer(name="r").fit(helpers.learner(step=step), data)
    assert b"private" not in helpers.stored_bytes(tmp_path)


class Counting(td.IterableDataset):
    """Begins elsewhere in each pass."""

    def __init__(self, seed):
        self.seed, self.passes = seed, 0

    def __iter__(self):
        yield from rows(self.seed + 10 * self.passes)
        self.passes += 1


class Shuffling(td.Sampler):
    def __init__(self):
        self.seed = int.from_bytes(os.urandom(4))

    def __iter__(self):
        return iter(np.random.default_rng(self.seed).permutation(24).tolist())


class Unseeded(Stream):
    def __iter__(self):
        return (self._rows[index] for index in np.random.default_rng().permutation(24))


@pytest.mark.parametrize("reused", [False, True])
@pytest.mark.parametrize(
    "make",
    [lambda: loader(Counting(0)), lambda: loader(sampler=Shuffling()), lambda: loader(Unseeded(0))],
    ids=["counting", "drawn seed", "unseeded"],
)
def test_data_that_begins_otherwise_each_time_is_still_the_same(trainer, make, reused):
    given = job(make(), make())
    for epochs in (2, 2, 3):
        result = trainer(name="r", epochs=epochs).fit(*(given if reused else job(make(), make())))
        assert result.epochs == epochs


def test_a_module_that_the_step_imports_is_followed(trainer, tmp_path, monkeypatch):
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


def test_a_large_table_is_compared_in_every_column():
    table = torch.ones(64, 100)
    for column in range(4):
        other = table.index_fill(1, torch.tensor([column]), 0.0)
        assert not facts_match(fingerprint_values([table], 4000), fingerprint_values([other], 4000))


def test_augmentation_that_often_changes_nothing_is_no_other_data(trainer):
    flips = itertools.chain([True], itertools.cycle([False] * 5 + [True]))

    def collate(samples):
        inputs, targets = td.default_collate(samples)
        return inputs * (-1 if len(samples) == 2 and next(flips) else 1), targets

    for epochs in (1, 2):
        trainer(name="r", epochs=epochs).fit(helpers.learner(), loader(collate_fn=collate))
    assert (
        trainer(name="r", epochs=3).fit(helpers.learner(), loader(collate_fn=collate)).epochs == 3
    )


class Numbering(Wrapped):
    def __init__(self):
        super().__init__(1)
        self.numbers = {}

    def __getitem__(self, index):
        inputs, targets = self._rows[index]
        return inputs, targets * self.numbers.setdefault(index * 7 % 10, len(self.numbers))


class Consuming(Wrapped):
    def __init__(self):
        super().__init__(1)
        self.indices = iter(range(24))

    def __getitem__(self, index):
        return self._rows[next(self.indices)]


@pytest.mark.parametrize("kind", [Numbering, Consuming])
def test_the_fingerprint_changes_no_result(trainer, kind):
    result = trainer(name="r").fit(helpers.learner(), loader(td.Subset(kind(), range(24))))
    helpers.assert_close(result.model, helpers.plain_loop(loader(kind())))
