"""Frozen modules, the whole average, and named validation sets."""

import copy

import block_models
import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MeanAbsoluteError

import raytrainer as rt

PROBE = torch.linspace(-1, 1, 8).view(2, 4)


class Student(block_models.Net):
    """Its buffers move as BatchNorm's do, but alike on any number of workers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(2))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, inputs):
        if self.training:
            self.level = 0.5 * self.level + self.gain.detach()
        return super().forward(inputs) + self.level + self.mask.exp()


def teacher():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def distil(model, batch, frozen=None):
    targets = (frozen or rt.context().frozen["teacher"])(batch[0])
    preds = model(batch[0])
    return rt.Output(F.mse_loss(preds, targets), preds=preds, targets=targets)


def valid_step(model, batch):
    rt.context().log("letters", len(rt.context().split))
    return distil(model, batch)


def learner(**overrides):
    parts = {"model": Student, "frozen": {"teacher": teacher}, "ema": rt.EMA(0.2)}
    return helpers.learner(**parts | {"step": distil, "valid_step": valid_step} | overrides)


class Probing(rt.Callback):
    """The first worker looks at the average while the last looks at the raw weights."""

    def on_step_end(self, context):
        if context.rank == 0:
            with context.averaged(), torch.no_grad():
                context.log("averaged", context.model(PROBE).sum())
        if context.rank == context.world_size - 1:
            context.log("raw", context.model.blocks[0].linear.weight.detach().sum())


def plain_loop():
    torch.manual_seed(0)
    model, frozen, probes = Student(), teacher().eval().requires_grad_(False), []
    optimizer, average = helpers.sgd(model), copy.deepcopy(model).eval().requires_grad_(False)
    for number, batch in enumerate(list(helpers.loader()) * 2):
        optimizer.zero_grad()
        distil(model, batch, frozen).loss.backward()
        optimizer.step()
        decay = min(0.2, number / (number + 10))
        for name, mean in average.state_dict().items():
            if name != "mask":
                mean.lerp_(model.state_dict()[name], 1 - decay)
        probes.append((average(PROBE).sum().item(), model.blocks[0].linear.weight.sum().item()))
    return average, frozen, probes


def sets():
    return {"wiki": helpers.loader(7, 4), "c": helpers.loader(2, 4)}


def settings(**more):
    metrics = {"valid/mae": MeanAbsoluteError()}
    return {
        "epochs": 2,
        "metrics": metrics,
        "monitor": "valid/c/mae",
        "callbacks": [Probing()],
    } | more


@scenarios.PLACES
def test_they_equal_the_plain_loop_also_through_a_resume(trainer, workers, strategy):
    arguments, own = (
        (learner(), helpers.loader(), sets()),
        settings(workers=workers, strategy=strategy),
    )
    whole, (average, frozen, probes) = trainer(**own).fit(*arguments), plain_loop()
    helpers.assert_close(whole.model, average)
    assert block_models.stored_weights(whole.checkpoint_path).keys() == average.state_dict().keys()
    seen = [(row["averaged"], row["raw"]) for row in scenarios.curves(whole)]
    torch.testing.assert_close(torch.tensor(seen), torch.tensor(probes))
    expected = {}
    for name, loader in sets().items():
        output = distil(average, loader.dataset.tensors, frozen)
        mae = F.l1_loss(output.preds, output.targets).item()
        values = {"loss": output.loss.item(), "mae": mae, "letters": len(name)}
        for prefix in [f"valid/{name}", *["valid"] * (name == "wiki")]:
            expected |= {f"{prefix}/{key}": value for key, value in values.items()}
    found = {key: value for key, value in whole.metrics.items() if key.startswith("valid/")}
    assert found == pytest.approx(expected, rel=1e-5)
    assert len(whole.history) == 2
    assert rt.open_run(whole.path).find_epoch("valid/c/mae") == whole.best_epoch
    scenarios.assert_same_run(scenarios.resumed(trainer, *arguments, stop=4, **own), whole)


def test_a_worker_lost_in_the_second_set_changes_nothing(trainer, tmp_path):
    dying = scenarios.dying(valid_step, tmp_path / "died", step=3, rank=0)

    def struck(model, batch):
        return (dying if rt.context().split == "c" else valid_step)(model, batch)

    own = trainer(**settings(workers=3))
    runs = [own.fit(learner(valid_step=v), helpers.loader(), sets()) for v in (struck, valid_step)]
    scenarios.assert_same_run(*runs)
    assert (tmp_path / "died").exists()


def test_a_plain_number_averages_the_buffers_too(trainer):
    number = scenarios.resumed(trainer, learner(ema=0.2), helpers.loader(), stop=2)
    helpers.assert_same_bits(
        number.model, trainer().fit(learner(ema=rt.EMA(0.2)), helpers.loader()).model
    )


def test_the_buffers_may_be_left_raw(trainer):
    ema = rt.EMA(0.2, buffers=False)
    result, raw = (trainer().fit(learner(ema=each), helpers.loader()) for each in (ema, None))
    assert torch.equal(result.model.level, raw.model.level)
    assert not torch.equal(result.model.gain, raw.model.gain)


def test_a_step_can_learn_from_the_average(trainer):
    def step(model, batch):
        preds = model(batch[0])  # Its graph holds the weights that are swapped next.
        with rt.context().averaged(), torch.no_grad():
            targets = model(batch[0])
        return F.mse_loss(preds, batch[1]) + F.mse_loss(preds, targets)

    torch.manual_seed(0)
    model = block_models.Net()
    optimizer, average = helpers.sgd(model), copy.deepcopy(model).requires_grad_(False)
    for number, (inputs, targets) in enumerate(helpers.loader()):
        optimizer.zero_grad()
        sum(F.mse_loss(model(inputs), each) for each in (targets, average(inputs))).backward()
        optimizer.step()
        for mean, raw in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(raw.detach(), 1 - number / (number + 10))
    given = helpers.learner(model=block_models.Net, step=step, ema=0.9)
    helpers.assert_close(trainer(workers=2).fit(given, helpers.loader()).model, average)
    with pytest.raises(rt.ConfigError, match="Under FSDP a step's weights are gathered"):
        trainer(workers=2, strategy="fsdp").fit(given, helpers.loader())


def test_a_frozen_module_comes_back_as_it_was(trainer):
    module = teacher()
    before = copy.deepcopy(module)
    trainer().fit(learner(frozen={"teacher": module}), helpers.loader())
    helpers.assert_same_bits(module, before)
    assert module.training
    assert all(p.requires_grad and p.grad is None for p in module.parameters())


def test_a_learner_without_an_optimizer_evaluates_and_predicts(trainer):
    given = rt.Learner(model=helpers.linear, step=helpers.mse)
    inputs, targets = helpers.regression().tensors
    preds = trainer().predict(given, helpers.loader())
    torch.testing.assert_close(preds, helpers.plain_loop([])(inputs))
    loss = trainer().evaluate(given, {"test": helpers.loader()})["test/loss"]
    assert loss == pytest.approx(F.mse_loss(preds, targets).item())
    with pytest.raises(rt.ConfigError, match="optimizer=None: training needs"):
        trainer().fit(given, helpers.loader())


def test_what_cannot_hold_is_refused(trainer):
    model = helpers.linear()
    with pytest.raises(rt.ConfigError, match="shares tensors with the model"):
        trainer().fit(helpers.learner(model=model, frozen={"reference": model}), helpers.loader())
    for valid, words in [
        ({}, "at least one"),
        ({"a/b": helpers.loader()}, "slash"),
        ({"a": 1}, "valid/a"),
        ({"train": helpers.loader()}, "could not tell"),
    ]:
        with pytest.raises(rt.ConfigError, match=words):
            trainer().fit(helpers.learner(), helpers.loader(), valid)
    with pytest.raises(rt.ConfigError, match="between 0 and 1"):
        rt.EMA(1)


def test_a_metric_may_belong_to_one_validation_set(trainer):
    def step(model, batch):
        if rt.context().split == "first":
            rt.context().log("second/other", 1)
        return helpers.mse(model, batch)

    sets = {"first": helpers.loader(8), "second": helpers.loader()}
    own = trainer(metrics={"valid/second/mean": lambda output: output.targets.mean()})
    row = own.fit(helpers.learner(step=step), helpers.loader(), sets).metrics
    assert row["valid/second/mean"] == pytest.approx(helpers.regression().tensors[1].mean().item())
    assert [key for key in row if key.endswith(("mean", "other"))] == [
        "valid/first/second/other",
        "valid/second/mean",
    ]


def test_predict_keeps_a_dict_whose_loss_is_for_each_sample(trainer):
    def step(model, batch):
        return {"loss": (model(batch[0]) - batch[1]).square().mean(1), "logits": model(batch[0])}

    preds = trainer().predict(helpers.learner(valid_step=step), helpers.loader())
    torch.testing.assert_close(preds, step(helpers.plain_loop([]), helpers.regression().tensors))
