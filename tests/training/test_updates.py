"""Each of the learner's options against the plain loop that it stands for."""

import copy

import kit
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
    expected = kit.plain_loop(
        kit.loader(), before=lambda m: norms.append(nn.utils.clip_grad_norm_(m.parameters(), 0.5))
    )
    result = trainer(workers=workers).fit(kit.learner(clip_norm=0.5), kit.loader())
    kit.assert_close(result.model, expected)
    logged = rt.open_run(result.path).steps()["grad_norm"].to_pylist()
    assert logged == pytest.approx([norm.item() for norm in norms], rel=1e-5)


def test_a_schedule_by_epochs(trainer):
    def scheduler(optimizer, total):
        return lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / total)

    learner = kit.learner(scheduler=scheduler, schedule_every="epoch")
    result = trainer(epochs=2).fit(learner, kit.loader())
    assert rates(result) == [0.05] * 3 + [0.025] * 3


def test_a_plateau_follows_the_monitor(trainer):
    learner = kit.learner(
        valid_step=kit.scripted([1.0, 2.0, 0.5, 0.6]),
        scheduler=lambda o, _: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0),
    )
    result = trainer(epochs=4, workers=2).fit(learner, kit.loader(8), kit.loader(8))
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

    train = DataLoader(TensorDataset(torch.arange(22) % 7, kit.regression().tensors[1]), 4)
    learner = rt.Learner(model=model, step=step, optimizer=optimizers)
    result = trainer(workers=workers, strategy=strategy).fit(learner, train)
    expected = kit.plain_loop(
        train, model=model, step=step, optimizer=lambda m: Together(optimizers(m))
    )
    kit.assert_close(result.model, expected)
    kit.assert_same_bits(rt.load_weights(model(), result.checkpoint_path), result.model)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_half_precision_is_the_plain_loop_under_autocast(trainer, precision, dtype):
    torch.manual_seed(0)
    model, scaler = kit.linear(), torch.amp.GradScaler("cpu")
    optimizer = kit.sgd(model)
    for batch in kit.loader(64):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = kit.mse(model, batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    result = trainer().fit(kit.learner(precision=precision, on_nonfinite="raise"), kit.loader(64))
    kit.assert_same_bits(result.model, model)
    assert any(rt.open_run(result.path).steps()["skipped"].to_pylist()) == (precision == "fp16")


def test_compiling_keeps_the_results_and_the_plain_keys(trainer):
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph)
        return graph.forward

    result = trainer().fit(kit.learner(model=mlp, compile={"backend": backend}), kit.loader())
    assert compiled
    kit.assert_close(rt.load_weights(mlp(), result.path), kit.plain_loop(kit.loader(), model=mlp))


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
        learner = kit.learner(
            model=lambda: nn.Sequential(Block(), Block(), kit.linear()), **options
        )
        return trainer().fit(learner, kit.loader()).model, Block.calls

    (plain, once), (saving, twice) = fit(), fit(grad_checkpointing=blocks)
    kit.assert_same_bits(saving, plain)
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
    result = trainer(workers=2, checkpoints=None).fit(rt.Learner(**parts), kit.loader(16))
    kit.assert_close(result.model, kit.plain_loop(kit.loader(16), **parts))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_average_is_validated_and_published(trainer, workers):
    raws = []
    last = kit.plain_loop(kit.loader(), before=lambda m: raws.append(copy.deepcopy(m.state_dict())))
    average = {}
    for n, raw in enumerate([*raws[1:], last.state_dict()]):
        decay = min(0.15, n / (n + 10))
        average = {k: decay * average.get(k, 0) + (1 - decay) * v for k, v in raw.items()}
    result = trainer(workers=workers).fit(kit.learner(ema=0.15), kit.loader(), kit.loader())
    published = rt.load_weights(kit.linear(), result.path)
    kit.assert_close(published, average)
    score = kit.mse(published, kit.regression().tensors).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(score, rel=1e-6)


def test_a_custom_backward(trainer):
    def backward(loss):
        parameters = list(rt.context().model.parameters())
        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = 2 * grad

    result = trainer(workers=2).fit(kit.learner(backward=backward), kit.loader())
    expected = kit.plain_loop(kit.loader(), step=lambda model, b: 2 * kit.mse(model, b).loss)
    kit.assert_close(result.model, expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_running_out_of_memory_halves_the_pieces_and_redoes_the_step(trainer, workers):
    def step(model, batch):
        if len(batch[0]) > 2 and rt.context().rank == max(workers - 1, 0):
            raise torch.OutOfMemoryError("out of memory")
        return kit.mse(model, batch)

    learner = kit.learner(step=step, micro_batch_size="auto")
    result = trainer(workers=workers).fit(learner, kit.loader(), kit.loader())
    kit.assert_close(result.model, kit.plain_loop(kit.loader()))
    assert result.steps == 3


def centred(model, batch):
    total = batch[0].sum(0)
    dist.all_reduce(total)
    return kit.mse(model, (batch[0] - total / 8, batch[1]))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_may_use_collectives_under_lockstep(trainer, workers):
    data = kit.loader(drop_last=True)
    result = trainer(workers=workers).fit(kit.learner(step=centred, lockstep=True), data, data)
    kit.assert_close(result.model, kit.plain_loop([(x - x.mean(0), y) for x, y in data]))


@pytest.mark.parametrize("unreadable", [(0, 1, 6, 7), (2, 3, 4, 5)])
def test_lockstep_passes_over_pieces_whose_samples_were_all_dropped(trainer, unreadable):
    def collate(samples):
        left = [sample for sample in samples if sample is not None]
        return default_collate(left) if left else None

    rows = [None if n in unreadable else row for n, row in enumerate(kit.regression(8))]
    data = DataLoader(rows, 8, collate_fn=collate)
    result = trainer(workers=2).fit(kit.learner(lockstep=True, micro_batch_size=2), data, data)
    kit.assert_close(result.model, kit.plain_loop(data))


def test_lockstep_refuses_data_that_would_hang_it(trainer):
    with pytest.raises(rt.ConfigError, match="drop_last"):
        trainer(workers=2).fit(kit.learner(step=centred, lockstep=True), kit.loader(17))


def test_an_error_frees_the_workers_that_wait_in_the_steps_collective(trainer):
    def step(model, batch):
        if (rt.context().rank, rt.context().step) == (1, 2):
            raise KeyError("mine")
        return centred(model, batch)

    with pytest.raises(rt.TrainingError, match="mine") as caught:
        trainer(workers=2).fit(kit.learner(step=step, lockstep=True), kit.loader(24))
    assert caught.value.rank == 1


def test_the_logged_score_is_the_saved_models_also_with_batch_norm(trainer):
    def model():
        return nn.Sequential(nn.BatchNorm1d(4), kit.linear())

    result = trainer(workers=2).fit(kit.learner(model=model), kit.loader(24), kit.loader(24))
    saved = rt.load_weights(model(), result.checkpoint).eval()
    score = kit.mse(saved, kit.regression(24).tensors).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(score, rel=1e-6)
    assert saved[0].num_batches_tracked == 3


@pytest.mark.parametrize(("mode", "step"), [("raise", 1), ("skip", 10)])
def test_a_loss_that_stays_not_finite_is_an_error(trainer, mode, step):
    learner = kit.learner(step=lambda m, b: kit.mse(m, b).loss * torch.inf, on_nonfinite=mode)
    with pytest.raises(rt.TrainingError, match="not finite") as caught:
        trainer(epochs=9).fit(learner, kit.loader())
    assert caught.value.step == step


def test_zero1_keeps_each_parameters_state_on_one_worker(trainer, tmp_path):
    notes = kit.Notes(tmp_path / "state")
    look = kit.At(
        3, lambda c: notes.add(sum(s["exp_avg"].numel() for s in c.optimizer.state.values()))
    )
    parts = {"model": mlp, "optimizer": kit.adamw}
    run = trainer(workers=2, strategy="zero1", callbacks=[look])
    kit.assert_close(
        run.fit(kit.learner(**parts), kit.loader()).model, kit.plain_loop(kit.loader(), **parts)
    )
    assert sorted(notes.rows()) == [(24,), (26,)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_given_module_holds_the_trained_weights(trainer, workers):
    torch.manual_seed(0)
    model = kit.linear()
    generator = torch.get_rng_state()
    result = trainer(workers=workers).fit(kit.learner(model=model), kit.loader())
    assert result.model is model
    assert torch.equal(torch.get_rng_state(), generator)
    kit.assert_close(model, kit.plain_loop(kit.loader()))
