"""Each of the learner's options against the plain loop that it stands for."""

import copy

import helpers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

import raytrainer as rt


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def rates(result):
    return rt.open_run(result.path).steps()["lr"].to_pylist()


@pytest.mark.parametrize("workers", [0, 3])
def test_clipping(trainer, workers):
    norms = []
    expected = helpers.plain_loop(
        helpers.loader(),
        before=lambda m: norms.append(nn.utils.clip_grad_norm_(m.parameters(), 0.5)),
    )
    result = trainer(workers=workers).fit(helpers.learner(clip_norm=0.5), helpers.loader())
    helpers.assert_close(result.model, expected)
    logged = rt.open_run(result.path).steps()["grad_norm"].to_pylist()
    assert logged == pytest.approx([norm.item() for norm in norms], rel=1e-5)


def test_a_schedule_by_epochs(trainer):
    def scheduler(optimizer, total):
        return lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / total)

    learner = helpers.learner(scheduler=scheduler, schedule_every="epoch")
    result = trainer(epochs=2).fit(learner, helpers.loader())
    assert rates(result) == [0.05] * 3 + [0.025] * 3


def test_a_plateau_follows_the_monitor(trainer):
    learner = helpers.learner(
        valid_step=helpers.scripted([1.0, 2.0, 0.5, 0.6]),
        scheduler=lambda o, _: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0),
    )
    result = trainer(epochs=4, workers=2).fit(learner, helpers.loader(8), helpers.loader(8))
    assert rates(result) == [0.05, 0.05, 0.025, 0.025]


class Together:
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
        train, model=model, step=step, optimizer=lambda m: Together(optimizers(m))
    )
    helpers.assert_close(result.model, expected)
    helpers.assert_same_bits(rt.load_weights(model(), result.checkpoint_path), result.model)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_half_precision_is_the_plain_loop_under_autocast(trainer, precision, dtype):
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


def test_compiling_keeps_the_results_and_the_plain_keys(trainer):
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
def test_gradient_checkpointing_recomputes_and_changes_nothing(trainer, blocks):
    def fit(**options):
        Block.calls = 0
        learner = helpers.learner(
            model=lambda: nn.Sequential(Block(), Block(), helpers.linear()), **options
        )
        return trainer().fit(learner, helpers.loader()).model, Block.calls

    (plain, once), (saving, twice) = fit(), fit(grad_checkpointing=blocks)
    helpers.assert_same_bits(saving, plain)
    assert (once, twice) == (6, 12)


def test_a_gradient_that_arrives_after_its_bucket_left_is_kept(trainer, monkeypatch):
    def model():
        layers = [nn.Linear(4, 2600), nn.Linear(2600, 2600), nn.Linear(2600, 2)]
        return nn.Sequential(*layers)

    def step(model, batch):
        hidden = model[0](batch[0])
        preds = sum(checkpoint(model[1:], hidden * n, use_reentrant=True) for n in (1, 2))
        return F.mse_loss(preds, batch[1])

    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", "0")
    parts = {"model": model, "step": step, "optimizer": lambda m: torch.optim.SGD(m.parameters())}
    result = trainer(workers=2, checkpoints=None).fit(rt.Learner(**parts), helpers.loader(16))
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(16), **parts))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_average_is_validated_and_published(trainer, workers):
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


def test_a_custom_backward(trainer):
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
def test_running_out_of_memory_halves_the_pieces_and_redoes_the_step(trainer, workers):
    def step(model, batch):
        if len(batch[0]) > 2 and rt.context().rank == max(workers - 1, 0):
            raise torch.OutOfMemoryError("out of memory")
        return helpers.mse(model, batch)

    learner = helpers.learner(step=step, micro_batch_size="auto")
    result = trainer(workers=workers).fit(learner, helpers.loader(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    assert result.steps == 3


def centred(model, batch):
    total = batch[0].sum(0)
    dist.all_reduce(total)
    return helpers.mse(model, (batch[0] - total / 8, batch[1]))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_may_use_collectives_under_lockstep(trainer, workers):
    data = helpers.loader(drop_last=True)
    result = trainer(workers=workers).fit(helpers.learner(step=centred, lockstep=True), data, data)
    helpers.assert_close(result.model, helpers.plain_loop([(x - x.mean(0), y) for x, y in data]))


@pytest.mark.parametrize("unreadable", [(0, 1, 6, 7), (2, 3, 4, 5)])
def test_lockstep_passes_over_pieces_whose_samples_were_all_dropped(trainer, unreadable):
    def collate(samples):
        left = [sample for sample in samples if sample is not None]
        return default_collate(left) if left else None

    rows = [None if n in unreadable else row for n, row in enumerate(helpers.regression(8))]
    data = DataLoader(rows, 8, collate_fn=collate)
    result = trainer(workers=2).fit(helpers.learner(lockstep=True, micro_batch_size=2), data, data)
    helpers.assert_close(result.model, helpers.plain_loop(data))


def test_lockstep_refuses_data_that_would_hang_it(trainer):
    with pytest.raises(rt.ConfigError, match="drop_last"):
        trainer(workers=2).fit(helpers.learner(step=centred, lockstep=True), helpers.loader(17))


def test_an_error_frees_the_workers_that_wait_in_the_steps_collective(trainer):
    def step(model, batch):
        if (rt.context().rank, rt.context().step) == (1, 2):
            raise KeyError("mine")
        return centred(model, batch)

    with pytest.raises(rt.TrainingError, match="mine") as caught:
        trainer(workers=2).fit(helpers.learner(step=step, lockstep=True), helpers.loader(24))
    assert caught.value.rank == 1


def test_the_logged_score_is_the_saved_models_also_with_batch_norm(trainer):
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
def test_a_loss_that_stays_not_finite_is_an_error(trainer, mode, step):
    learner = helpers.learner(
        step=lambda m, b: helpers.mse(m, b).loss * torch.inf, on_nonfinite=mode
    )
    with pytest.raises(rt.TrainingError, match="not finite") as caught:
        trainer(epochs=9).fit(learner, helpers.loader())
    assert caught.value.step == step


def test_zero1_keeps_each_parameters_state_on_one_worker(trainer, tmp_path):
    notes = helpers.Notes(tmp_path / "state")
    look = helpers.At(
        3, lambda c: notes.add(sum(s["exp_avg"].numel() for s in c.optimizer.state.values()))
    )
    parts = {"model": mlp, "optimizer": helpers.adamw}
    run = trainer(workers=2, strategy="zero1", callbacks=[look])
    helpers.assert_close(
        run.fit(helpers.learner(**parts), helpers.loader()).model,
        helpers.plain_loop(helpers.loader(), **parts),
    )
    assert sorted(notes.rows()) == [(24,), (26,)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_given_module_holds_the_trained_weights(trainer, workers):
    torch.manual_seed(0)
    model = helpers.linear()
    generator = torch.get_rng_state()
    result = trainer(workers=workers).fit(helpers.learner(model=model), helpers.loader())
    assert result.model is model
    assert torch.equal(torch.get_rng_state(), generator)
    helpers.assert_close(model, helpers.plain_loop(helpers.loader()))
