"""How often the host waits for the device, and how much of the device's memory a step takes."""

import gc
import warnings
from collections import Counter
from functools import partial

import gpus
import helpers
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

QUIET = range(18, 31)  # Steps in which no audit is due.


class Waits(rt.Callback):
    """Notes each worker's waits in those steps. torch reports them as warnings."""

    def __init__(self, notes):
        self.notes = notes

    def on_step_end(self, context):
        if context.step == QUIET.start - 1:
            self.catching = warnings.catch_warnings(record=True)
            self.seen = self.catching.__enter__()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
        if context.step == QUIET[-1]:
            torch.cuda.set_sync_debug_mode("default")
            self.catching.__exit__()
            waits = [each for each in self.seen if "called a synchronizing" in str(each.message)]
            print(Counter(f"{each.filename}:{each.lineno}: {each.message}" for each in waits))
            self.notes.add(len(waits))


def logging(model, batch):
    loss = gpus.step(model, batch)
    rt.context().log("double", 2 * loss)
    return loss


def weighed(model, batch):
    return rt.Output(gpus.step(model, batch), weight=(batch[1] >= 0).sum())


def predicting(model, batch):
    logits = model(batch[0])
    return rt.Output(nn.functional.cross_entropy(logits, batch[1]), preds=logits, targets=batch[1])


FUNCTIONS = {
    "accuracy": lambda output: (output.preds.argmax(1) == output.targets).float().mean(),
    "spread": lambda output: {"std": output.preds.std(), "perplexity": output.loss.exp()},
}


def tensor_rate(model):
    return torch.optim.AdamW(model.parameters(), torch.tensor(0.01, device="cuda"), fused=True)


def with_buffers():
    return nn.Sequential(nn.BatchNorm1d(16), gpus.network())


KINDS = {
    "plain": ({}, {}),
    "fp16": ({"precision": "fp16", "clip_norm": 1.0}, {}),
    "pieces": ({"micro_batch_size": 4, "ema": 0.9}, {}),
    "buffers": ({"model": with_buffers, "batch_scope": "local"}, {}),
    "tensor weight": ({"step": weighed, "micro_batch_size": 4}, {}),
    "tensor rate": ({"optimizer": tensor_rate}, {}),
    "deterministic": ({"micro_batch_size": 4}, {"deterministic": True}),
    "lockstep": ({"lockstep": True, "micro_batch_size": 4}, {}),
    "metric functions": ({"step": predicting, "micro_batch_size": 4}, {"metrics": FUNCTIONS}),
    "zero1": ({}, {"strategy": "zero1"}),
}


@pytest.mark.parametrize("workers", [0, 2], ids=["here", "on_ray"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_host_waits_once_a_step(trainer, tmp_path, kind, workers):
    (parts, settings), notes = KINDS[kind], helpers.Notes(tmp_path / "notes")
    own = trainer(workers=workers, callbacks=[Waits(notes)], **settings)
    own.fit(gpus.learner(**{"step": logging, **parts}), gpus.loader(16 * 32))
    assert notes.rows() == [(len(QUIET),)] * max(workers, 1)


WIDTH, LAYERS = 512, 32
WEIGHTS = LAYERS * WIDTH * WIDTH * 4


class Peak(rt.Callback):
    """Notes the most memory that the steps took, weights and all."""

    def __init__(self, notes, last):
        self.notes, self.last = notes, last

    def on_step_end(self, context):
        if context.step == 2:  # By now cuBLAS has its workspaces.
            gradients = [each.grad for each in context.model.parameters()]
            held = [*context.model.state_dict().values(), *gradients]
            self.others = torch.cuda.memory_allocated() - sum(each.nbytes for each in held)
            self.others *= not gpus.SIMULATED
            torch.cuda.reset_peak_memory_stats()
        if context.step == self.last:
            self.notes.add(torch.cuda.max_memory_allocated() - self.others)


def deep():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def tabled():
    model = nn.Linear(WIDTH, 1)
    model.register_buffer("table", torch.ones(WEIGHTS // 4))
    return model


@pytest.fixture
def peak(trainer, tmp_path):
    def measure(parts, settings, shape=(4, WIDTH), batches=5):
        gc.collect()
        before, notes = torch.cuda.memory_allocated(), helpers.Notes(tmp_path / "notes")
        learner = rt.Learner(
            step=lambda model, batch: model(batch[0]).square().mean(),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
            **parts,
        )
        data = DataLoader(TensorDataset(torch.ones(batches * shape[0], *shape[1:])), shape[0])
        trainer(callbacks=[Peak(notes, 5)], checkpoints=None, **settings).fit(learner, data)
        here = gpus.SIMULATED and not settings.get("workers")
        return max(most for (most,) in notes.rows()) - before * here

    return measure


@pytest.mark.parametrize("workers", [0, 2], ids=["here", "on_ray"])
@pytest.mark.parametrize(
    ("model", "deterministic", "most"),
    [(deep, False, 2.3), (deep, True, 4.0), (tabled, False, 1.1)],
    ids=["two pieces", "deterministic", "constant buffer"],
)
def test_the_peak_of_memory_in_units_of_the_model(peak, model, deterministic, most, workers):
    parts = {"model": model, "micro_batch_size": 1 if workers else 2}
    assert 1 <= peak(parts, {"workers": workers, "deterministic": deterministic}) / WEIGHTS <= most


def test_accumulation_keeps_few_batches_on_the_device(peak):
    parts = {"model": partial(nn.Linear, WIDTH, 1), "grad_accumulation": 16}
    batch = 4 * 64 * WIDTH * 4
    assert 1 <= peak(parts, {}, (4, 64, WIDTH), 5 * 16) / batch <= 4


def test_fit_leaves_nothing_on_the_device(trainer):
    learner = helpers.learner(
        model=deep,
        step=lambda model, batch: model(batch[0]).mean(),
        optimizer=helpers.adamw,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR,
    )
    data = DataLoader(TensorDataset(torch.ones(8, WIDTH)), 4)
    trainer().fit(learner, data)  # cuBLAS keeps its workspaces.
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        result = trainer().fit(learner, data)
        assert (result.status, torch.cuda.memory_allocated()) == ("completed", before)
    finally:
        gc.enable()
