"""Tests `on_epoch_start`, `on_before_update`, `on_validation_start` and `on_end`."""

import math

import fault_injection
import helpers
import pytest
import torch
from fault_injection import Strike
from torch import nn
from torch.utils.data import DataLoader, Dataset

import raytrainer as rt

HOOKS = [name for name in vars(rt.Callback) if name.startswith("on_") and name != "on_start"]


class Calls(rt.Callback):
    """Lists the calls of all hooks in its state, and changes the learning rate in each."""

    def __init__(self):
        self.calls = []

    def note(self, hook, context):
        self.calls.append(f"{hook} {context.epoch} {context.step}")
        context.log(hook, len(self.calls))
        for optimizer in context.optimizer if context.phase else [context.optimizer]:
            optimizer.param_groups[0]["lr"] *= 0.9 + 0.1 * torch.rand(()).item()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


for _hook in HOOKS:
    setattr(Calls, _hook, lambda self, context, hook=_hook: self.note(hook, context))


class Hook(rt.Callback):
    """Has the given functions as its hooks."""

    def __init__(self, **hooks):
        vars(self).update(hooks)


def fit(trainer, *callbacks, learner=None, **settings):
    learner, valid = learner or helpers.learner(), helpers.loader(8, 4)
    return trainer(epochs=2, callbacks=callbacks, **settings).fit(
        learner, helpers.loader(16), valid
    )


def test_order_and_logged_numbers(trainer):
    result = fit(trainer, calls := Calls())
    first_epoch = [
        "on_epoch_start 1 0",
        "on_before_update 1 1",
        "on_step_end 1 1",
        "on_before_update 1 2",
        "on_step_end 1 2",
        "on_validation_start 1 2",
        "on_validation_end 1 2",
        "on_epoch_end 1 2",
    ]
    assert calls.calls[:9] == [*first_epoch, "on_epoch_start 2 2"]
    assert calls.calls[15:] == ["on_epoch_end 2 4", "on_end 2 4"]
    names = "train/on_epoch_start", "train/on_before_update", "valid/on_validation_start"
    assert [[row[name] for name in names] for row in result.history] == [[1, 3, 6], [9, 11, 14]]
    assert [row.get("train/on_end") for row in result.history] == [None, 17]
    assert rt.open_run(result.path).steps()["on_before_update"].to_pylist() == [2, 4, 10, 12]


@pytest.mark.parametrize(
    ("hook", "step", "fault"),
    [
        ("on_epoch_start", 2, "fail"),
        ("on_before_update", 3, "fail"),
        ("on_validation_start", 2, "fail"),
        ("on_end", 4, "fail"),
        ("on_epoch_start", 2, "kill"),
        ("on_before_update", 3, "kill"),
        ("on_validation_start", 2, "kill in validation"),
        ("on_end", 4, "kill"),
    ],
)
def test_each_call_takes_effect_once_after_a_fault(trainer, tmp_path, hook, step, fault):
    expected = fit(trainer, Calls())
    then = "raytrainer.train.evaluation:Evaluator.measure" if " " in fault else None
    action = getattr(fault_injection, fault.split()[0])
    strike = Strike(tmp_path / "struck", action, hook, then=then, step=step, rank=1)
    if fault == "fail":
        with pytest.raises(rt.TrainingError, match=r"Worker 1 .* the first time"):
            fit(trainer, Calls(), strike, name="r", workers=2)
    result = fit(trainer, Calls(), strike, name="r", workers=2)
    assert (tmp_path / "struck-1").exists()
    helpers.assert_close(result.model, expected.model)
    assert result.history == [pytest.approx(row, abs=1e-5) for row in expected.history]


@pytest.mark.parametrize(("hook", "step"), [("on_epoch_start", 2), ("on_step_end", 3)])
def test_a_resume_repeats_no_call(trainer, hook, step):
    def stop(context):
        if context.step == step and not stopped:
            stopped.append(context.stop())

    stopped, expected = [], Calls()
    fit(trainer, expected)
    assert fit(trainer, calls := Calls(), Hook(**{hook: stop}), name="r").status == "interrupted"
    assert not any(call.startswith("on_end") for call in calls.calls)
    for _ in range(2):
        fit(trainer, calls := Calls(), Hook(**{hook: stop}), name="r", if_exists="resume")
        assert calls.calls == expected.calls


class Scaled(Dataset):
    """Scales the inputs of `regression` by a factor that a callback sets."""

    def __init__(self):
        self.factor, self.clean = 0.0, helpers.regression(16)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.clean[index][0] * self.factor, self.clean[index][1]


def test_epoch_start_precedes_the_data(trainer):
    data = Scaled()
    scale = Hook(on_epoch_start=lambda context: setattr(data, "factor", context.epoch))
    result = trainer(epochs=2, callbacks=[scale]).fit(helpers.learner(), DataLoader(data, 8))
    batches = [(x * epoch, y) for epoch in (1, 2) for x, y in helpers.loader(16)]
    helpers.assert_close(result.model, helpers.plain_loop(batches))


def change_gradients(model):
    model[0].weight.grad.clamp_(-0.05, 0.05)
    model[1].weight.grad = model[1].weight.grad / model[1].weight.grad.norm()
    model[1].bias.grad = None


def two_layers():
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"workers": 2},
        {"workers": 2, "deterministic": True},
        {"workers": 2, "strategy": "zero1"},
        {"workers": 2, "strategy": "fsdp"},
    ],
    ids=str,
)
def test_changed_gradients_are_clipped_and_applied(trainer, settings):
    def before(model):
        change_gradients(model)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())

    def on_before_update(context):
        change_gradients(context.model)
        context.optimizer.param_groups[0]["lr"] = 0.02

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    norms = []
    expected = helpers.plain_loop(
        helpers.loader(16), model=two_layers, optimizer=sgd, epochs=2, before=before
    )
    learner = helpers.learner(model=two_layers, clip_norm=0.5, micro_batch_size=3)
    result = fit(trainer, Hook(on_before_update=on_before_update), learner=learner, **settings)
    helpers.assert_close(result.model, expected)
    steps = rt.open_run(result.path).steps()
    assert steps["grad_norm"].to_pylist() == pytest.approx(norms)
    assert steps["lr"].to_pylist() == pytest.approx([0.02] * 4)


def test_the_finite_check_sees_the_changed_gradient(trainer):
    spoil = Hook(on_before_update=lambda context: context.model.bias.grad.fill_(math.nan))
    with pytest.raises(rt.TrainingError, match="gradient is not finite"):
        fit(trainer, spoil, learner=helpers.learner(on_nonfinite="raise"))

    def step(model, batch):
        return helpers.mse(model, batch).loss + (model.bias * 0).sqrt().sum()

    mend = Hook(on_before_update=lambda context: context.model.bias.grad.nan_to_num_())
    result = fit(trainer, mend, learner=helpers.learner(step=step, on_nonfinite="raise"))
    assert result.steps == 4


def test_each_phase_has_its_call_and_name(trainer):
    def phase(name, index):
        def step(model, batch):
            assert rt.context().phase == name
            return helpers.mse(model, batch)

        return rt.Phase(name, step=step, optimizer=lambda model: helpers.sgd(model[index]))

    def note(context):
        seen.append((context.phase, [layer.bias.grad is not None for layer in context.model]))

    seen, phases = [], [phase("first", 0), phase("second", 1)]
    learner = rt.Learner(model=two_layers, phases=phases, valid_step=helpers.mse)
    fit(trainer, Hook(on_before_update=note, on_step_end=note), learner=learner)
    assert seen[:3] == [("first", [True, False]), ("second", [False, True]), (None, [True, True])]


def test_validation_keeps_the_modes_that_its_hook_sets(trainer):
    def start(context):
        assert not any(module.training for module in context.model.modules())
        context.model[2].train()

    def step(model, batch):
        if not rt.context().is_trial:
            seen.add((rt.context().split, model[0].training, model[2].training))
        return helpers.mse(model, batch)

    seen, learner = set(), helpers.learner(model=helpers.noisy_model, step=step)
    fit(trainer, Hook(on_validation_start=start), learner=learner)
    assert seen == {("train", True, True), ("valid", False, True)}


@pytest.mark.parametrize("settings", [{"workers": 2}, {"early_stopping": lambda rows: "enough"}])
def test_changes_in_on_end_are_in_the_result(trainer, settings):
    result = fit(trainer, Hook(on_end=lambda context: context.model.bias.data.fill_(7)), **settings)
    saved = rt.load_weights(helpers.linear(), rt.open_run(result.path).checkpoints[-1])
    assert result.model.bias.tolist() == saved.bias.tolist() == [7, 7]
