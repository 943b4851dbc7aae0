"""Runs context and tensor parallelism on four ranks of one GPU. The oracle is a plain loop.

Context parallelism splits transformers' models, so its tests are skipped without that library.
"""

from functools import partial
from importlib.util import find_spec
from unittest import mock

import gpus
import helpers
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import raytrainer as rt

if HAS_TRANSFORMERS := bool(find_spec("transformers")):
    import split_language_models as lm

pytestmark = gpus.needs_gpu
needs_transformers = pytest.mark.skipif(not HAS_TRANSFORMERS, reason="needs transformers")

LAYOUTS = {
    "context2": {"context_parallel": 2},
    "tensor2": {"tensor_parallel": 2},
    "context4": {"context_parallel": 4},
    "both_fsdp": {"context_parallel": 2, "tensor_parallel": 2, "strategy": "fsdp"},
}
MLP_PLAN = rt.TensorParallel(2, {"0": "colwise", "2": "rowwise", "4": "colwise_gather_output"})
# Heads of 32 features, which every fused attention kernel accepts.
WIDE = {"hidden_size": 128, "initializer_range": 0.07}
# Each of two peers has two chunks, and a GPU takes 2048 queries at a time.
LONG = 301 if gpus.SIMULATED else 9001
TOLERANCE = 2e-5  # As on CPUs.


@pytest.fixture(scope="module")
def rank_count():
    return 4


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 16), nn.Tanh(), nn.Linear(16, 4)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_torch_model_with_a_plan_matches_a_plain_loop(fit, strategy):
    """The last batch has one sample, so one pair of peers is idle in its step."""
    train, valid = gpus.loader(49), gpus.loader(21)
    learner = gpus.learner(model=mlp, clip_norm=0.5, micro_batch_size=5)
    result = fit(learner, train, valid, tensor_parallel=MLP_PLAN, strategy=strategy)
    expected = gpus.plain_loop(train, clip_norm=0.5, model=mlp)
    gpus.assert_close(result.model, expected)
    inputs, targets = valid.dataset.tensors
    loss = F.cross_entropy(expected(inputs), targets).item()
    assert result.metrics["valid/loss"] == pytest.approx(loss, rel=1e-5)


@needs_transformers
@pytest.mark.parametrize(
    ("layout", "family", "form"),
    [
        ("context2", "llama", "right"),
        ("context2", "gemma2", "left"),  # Eager attention, with soft-capping and a sliding window.
        ("tensor2", "qwen3", "packed"),
        ("context4", "mistral", "packed"),  # A sliding window.
        ("both_fsdp", "llama", "left"),
    ],
)
def test_language_model_matches_a_plain_loop(fit, layout, family, form):
    train, valid = lm.loader(form), lm.loader(form, samples=3, seed=1)
    result = fit(lm.learner(family, clip_norm=0.5), train, valid, **LAYOUTS[layout])
    expected = lm.plain_loop(family, train, clip_norm=0.5, device="cuda")
    helpers.assert_close(result.model, expected, TOLERANCE)
    assert result.metrics["valid/loss"] == pytest.approx(lm.mean_loss(expected, valid), rel=1e-5)


def long_loader(form):
    """Return two batches, each of a long row and a shorter one."""
    generator = torch.Generator().manual_seed(0)
    lengths = [LONG, LONG // 3] * 2
    rows = [torch.randint(1, lm.VOCABULARY, (n,), generator=generator) for n in lengths]
    return DataLoader(rows, 2, collate_fn=lm.COLLATORS[form])


@needs_transformers
@pytest.mark.parametrize(
    ("form", "window"),
    [("right", None), ("packed", None), ("right", LONG // 4)],
    ids=["padded", "packed", "sliding_window"],
)
def test_long_sequence_matches_a_plain_loop(fit, form, window):
    model = partial(lm.build, "mistral", **WIDE, sliding_window=window)
    result = fit(lm.learner(model), long_loader(form), **LAYOUTS["context2"])
    expected = lm.plain_loop(model, long_loader(form), device="cuda")
    helpers.assert_close(result.model, expected, TOLERANCE)


def own_loss_in_bf16(model, batch):
    with torch.autocast("cuda", torch.bfloat16):
        return lm.own_loss(model, batch)


@needs_transformers
@pytest.mark.parametrize("layout", ["context2", "both_fsdp"])
def test_bf16_with_activation_checkpointing_is_as_accurate_as_autocast(fit, layout):
    model, data = partial(lm.build, "llama", **WIDE), long_loader("right")
    learner = lm.learner(model, precision="bf16", grad_checkpointing=True)
    split = fit(learner, data, **LAYOUTS[layout]).model
    autocast = lm.plain_loop(model, data, step=own_loss_in_bf16, device="cuda")
    exact = parameters_to_vector(lm.plain_loop(model, data, device="cuda").parameters())
    error, usual = (
        (parameters_to_vector(trained.parameters()) - exact).norm() for trained in (split, autocast)
    )
    assert 0.5 * usual < error < 2 * usual


@needs_transformers
def test_dropout_is_the_same_when_activations_are_recomputed(fit):
    model = partial(lm.build, "llama", **WIDE, attention_dropout=0.3)
    kept, recomputed = (
        fit(lm.learner(model, grad_checkpointing=is_on), lm.loader(), **LAYOUTS["context2"]).model
        for is_on in (False, True)
    )
    helpers.assert_close(recomputed, kept, TOLERANCE)


@needs_transformers
def test_run_resumes_with_another_layout(fit):
    for steps, layout in enumerate(["both_fsdp", "context4", "tensor2"], 1):
        stop = [helpers.stop_at(steps)] * (steps < 3)
        result = fit(lm.learner(), lm.loader(), name="run", callbacks=stop, **LAYOUTS[layout])
    expected = lm.plain_loop("llama", lm.loader(), device="cuda")
    helpers.assert_close(result.model, expected, TOLERANCE)


def muon_and_adamw(model):
    matrices = [p for name, p in model.named_parameters() if "proj" in name]
    others = [p for name, p in model.named_parameters() if "proj" not in name]
    return [torch.optim.Muon(matrices, 1e-2), torch.optim.AdamW(others, 1e-2, eps=1e-3)]


@needs_transformers
def test_muon_gets_whole_tensors(fit):
    """Muon orthogonalizes in bfloat16, so rounding in the gradient moves its result further."""
    result = fit(lm.learner(optimizer=muon_and_adamw), lm.loader(), **LAYOUTS["both_fsdp"])
    expected = lm.plain_loop("llama", lm.loader(), optimizer=muon_and_adamw, device="cuda")
    helpers.assert_close(result.model, expected, 1e-3)


def step_that_fails_on_rank_1(place, model, batch):
    """Raise in the second step, between two collectives of the forward or the backward pass."""
    context = rt.context()
    is_due = (context.step, context.rank) == (2, 1) and not context.is_trial

    def fail(*_):
        raise ValueError("only here")

    def normalize(inputs):
        if is_due and place == "forward":
            fail()
        elif is_due:
            inputs.register_hook(fail)
        return type(norm).forward(norm, inputs)

    norm = model.model.layers[1].input_layernorm
    with mock.patch.object(norm, "forward", normalize):
        return rt.transformers_step(model, batch)


@needs_transformers
@pytest.mark.parametrize(("layout", "place"), [("context2", "forward"), ("both_fsdp", "backward")])
def test_error_on_one_peer_reaches_all_ranks_and_loses_no_step(ranks, fit, tmp_path, layout, place):
    settings = {"name": "run", **LAYOUTS[layout]}

    def message_of_the_error(rank):
        quiet = {"storage_path": tmp_path, "loggers": [], "progress": "none"}
        learner = lm.learner(step=partial(step_that_fails_on_rank_1, place))
        try:
            rt.Trainer(device="cuda", **quiet, **settings).fit(learner, lm.loader())
        except rt.TrainingError as error:
            return str(error)
        return "There was no error."

    messages = ranks.run(message_of_the_error)
    assert all("Worker 1 failed in step 2: ValueError: only here" in text for text in messages)
    assert "step 1 stands" in messages[0]  # Only rank 0 reads the storage.
    result = fit(lm.learner(), lm.loader(), **settings)
    expected = lm.plain_loop("llama", lm.loader(), device="cuda")
    helpers.assert_close(result.model, expected, TOLERANCE)
