"""Each of the learner's options, against the plain loop that it stands for."""

import copy

import helpers
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def rates(result):
    return rt.open_run(result.path).steps()["lr"].to_pylist()


@pytest.mark.parametrize("workers", [0, 3])
def test_gradient_clipping(trainer, workers):
    norms = []
    expected = helpers.plain_loop(
        helpers.loader(),
        before=lambda m: norms.append(nn.utils.clip_grad_norm_(m.parameters(), 0.5)),
    )
    result = trainer(workers=workers).fit(helpers.learner(clip_norm=0.5), helpers.loader())
    helpers.assert_close(result.model, expected)
    logged = rt.open_run(result.path).steps()["grad_norm"].to_pylist()
    assert logged == pytest.approx([norm.item() for norm in norms], rel=1e-5)


def test_schedule_by_epochs(trainer):
    def scheduler(optimizer, total):
        return lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / total)

    learner = helpers.learner(scheduler=scheduler, schedule_every="epoch")
    result = trainer(epochs=2).fit(learner, helpers.loader())
    assert rates(result) == [0.05] * 3 + [0.025] * 3


def test_plateau_scheduler_follows_the_monitor(trainer):
    learner = helpers.learner(
        valid_step=helpers.scripted([1.0, 2.0, 0.5, 0.6]),
        scheduler=lambda o, _: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0),
    )
    result = trainer(epochs=4, workers=2).fit(learner, helpers.loader(8), helpers.loader(8))
    assert rates(result) == [0.05, 0.05, 0.025, 0.025]


class JointOptimizer:
    def __init__(self, optimizers):
        self.optimizers = optimizers

    def __getattr__(self, method):
        return lambda: [getattr(optimizer, method)() for optimizer in self.optimizers]


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (2, "ddp"), (3, "zero1")])
def test_frozen_unused_tied_and_sparse_parameters_under_two_optimizers(trainer, workers, strategy):
    def model():
        names = ("frozen", "unused", "first", "tied")
        parts = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
        parts["table"] = nn.Embedding(9, 2, sparse=True)
        parts.frozen.requires_grad_(False)
        parts.tied.weight = parts.first.weight
        return parts

    def step(model, batch):
        return F.mse_loss(model.tied(model.frozen(model.first(model.table(batch[0])))), batch[1])

    def optimizers(model):
        dense = [p for name, p in model.named_parameters() if not name.startswith("table")]
        return [torch.optim.AdamW(dense, 0.01), torch.optim.SparseAdam([model.table.weight], 0.01)]

    train = DataLoader(TensorDataset(torch.arange(22) % 7, helpers.regression().tensors[1]), 4)
    learner = rt.Learner(model=model, step=step, optimizer=optimizers)
    result = trainer(workers=workers, strategy=strategy).fit(learner, train)
    expected = helpers.plain_loop(
        train, model=model, step=step, optimizer=lambda m: JointOptimizer(optimizers(m))
    )
    helpers.assert_close(result.model, expected)
    helpers.assert_same_bits(rt.load_weights(model(), result.checkpoint_path), result.model)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_mixed_precision_matches_the_plain_loop_under_autocast(trainer, precision, dtype):
    torch.manual_seed(0)
    model, scaler = helpers.linear(), torch.amp.GradScaler("cpu")
    optimizer = helpers.sgd(model)
    for batch in helpers.loader(64):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = helpers.mse(model, batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    result = trainer().fit(
        helpers.learner(precision=precision, on_nonfinite="raise"), helpers.loader(64)
    )
    helpers.assert_same_bits(result.model, model)
    assert any(rt.open_run(result.path).steps()["skipped"].to_pylist()) == (precision == "fp16")


def test_compile_keeps_results_and_state_dict_keys(trainer):
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        return graph.forward

    result = trainer().fit(
        helpers.learner(model=mlp, compile={"backend": backend}), helpers.loader()
    )
    assert compiled
    helpers.assert_close(
        rt.load_weights(mlp(), result.path), helpers.plain_loop(helpers.loader(), model=mlp)
    )


class Block(nn.Sequential):
    calls = 0

    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))

    def forward(self, inputs):
        Block.calls += 1
        return super().forward(inputs)


@pytest.mark.parametrize("blocks", [True, (Block,)])
def test_activation_checkpointing_recomputes_and_keeps_the_bits(trainer, blocks):
    def fit(**options):
        Block.calls = 0
        learner = helpers.learner(
            model=lambda: nn.Sequential(Block(), Block(), helpers.linear()), **options
        )
        return trainer().fit(learner, helpers.loader()).model, Block.calls

    (plain, once), (checkpointed, twice) = fit(), fit(grad_checkpointing=blocks)
    helpers.assert_same_bits(checkpointed, plain)
    assert (once, twice) == (6, 12)


@pytest.mark.parametrize("workers", [0, 2])
def test_ema_is_validated_and_published(trainer, workers):
    raws = []
    last = helpers.plain_loop(
        helpers.loader(), before=lambda m: raws.append(copy.deepcopy(m.state_dict()))
    )
    average = {}
    for n, raw in enumerate([*raws[1:], last.state_dict()]):
        decay = min(0.15, n / (n + 10))
        average = {k: decay * average.get(k, 0) + (1 - decay) * v for k, v in raw.items()}
    result = trainer(workers=workers).fit(
        helpers.learner(ema=0.15), helpers.loader(), helpers.loader()
    )
    published = rt.load_weights(helpers.linear(), result.path)
    helpers.assert_close(published, average)
    score = helpers.mse(published, helpers.regression().tensors).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(score, rel=1e-6)


def test_custom_backward(trainer):
    def backward(loss):
        parameters = list(rt.context().model.parameters())
        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = 2 * grad

    result = trainer(workers=2).fit(helpers.learner(backward=backward), helpers.loader())
    expected = helpers.plain_loop(
        helpers.loader(), step=lambda model, b: 2 * helpers.mse(model, b).loss
    )
    helpers.assert_close(result.model, expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_out_of_memory_halves_microbatches_and_redoes_the_step(trainer, workers):
    def step(model, batch):
        if len(batch[0]) > 2 and rt.context().rank == max(workers - 1, 0):
            raise torch.OutOfMemoryError("out of memory")
        return helpers.mse(model, batch)

    learner = helpers.learner(step=step, micro_batch_size="auto")
    result = trainer(workers=workers).fit(learner, helpers.loader(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    assert result.steps == 3


def test_logged_score_is_that_of_the_saved_model_with_batch_norm(trainer):
    def model():
        return nn.Sequential(nn.BatchNorm1d(4), helpers.linear())

    result = trainer(workers=2).fit(
        helpers.learner(model=model), helpers.loader(24), helpers.loader(24)
    )
    saved = rt.load_weights(model(), result.checkpoint).eval()
    score = helpers.mse(saved, helpers.regression(24).tensors).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(score, rel=1e-6)
    assert saved[0].num_batches_tracked == 3


@pytest.mark.parametrize(("mode", "step"), [("raise", 1), ("skip", 10)])
def test_persistently_non_finite_loss_is_an_error(trainer, mode, step):
    learner = helpers.learner(
        step=lambda m, b: helpers.mse(m, b).loss * torch.inf, on_nonfinite=mode
    )
    with pytest.raises(rt.TrainingError, match="not finite") as caught:
        trainer(epochs=9).fit(learner, helpers.loader())
    assert caught.value.step == step


def test_zero1_keeps_each_optimizer_state_on_one_rank(trainer, tmp_path):
    notes = helpers.Notes(tmp_path / "state")
    record_state_size = helpers.At(
        3, lambda c: notes.add(sum(s["exp_avg"].numel() for s in c.optimizer.state.values()))
    )
    parts = {"model": mlp, "optimizer": helpers.adamw}
    run = trainer(workers=2, strategy="zero1", callbacks=[record_state_size])
    helpers.assert_close(
        run.fit(helpers.learner(**parts), helpers.loader()).model,
        helpers.plain_loop(helpers.loader(), **parts),
    )
    assert sorted(notes.rows()) == [(24,), (26,)]


@pytest.mark.parametrize("workers", [0, 2])
def test_given_module_holds_the_trained_weights(trainer, workers):
    torch.manual_seed(0)
    model = helpers.linear()
    generator = torch.get_rng_state()
    result = trainer(workers=workers).fit(helpers.learner(model=model), helpers.loader())
    assert result.model is model
    assert torch.equal(torch.get_rng_state(), generator)
    helpers.assert_close(model, helpers.plain_loop(helpers.loader()))
