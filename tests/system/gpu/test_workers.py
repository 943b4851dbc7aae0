"""Several GPUs on Ray compute what one does."""

import os

import fault_injection
import gpus
import helpers
import pytest
import torch
import torch.nn.functional as F
from gpus import assert_close, learner, loader, network, plain_loop
from torch import nn
from torchmetrics import Accuracy

import raytrainer as rt
from raytrainer.runtime.process_setup import TorchSettings


def assert_over_nccl(events):
    assert "NCCL" in str(events.of(rt.RunStarted))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "main", rt.Strategy(), "fsdp"])
def test_training_validation_and_predictions_match_a_plain_loop(trainer, strategy, workers):
    def scored(model, batch):
        logits = model(batch[0])
        return rt.Output(F.cross_entropy(logits, batch[1]), preds=logits, targets=batch[1])

    train, valid, events = loader(98), loader(37), helpers.Events()
    metrics = {"accuracy": Accuracy("multiclass", num_classes=4)}
    own = trainer(workers=workers, strategy=strategy, epochs=2, metrics=metrics, progress=events)
    parts = learner(step=scored, clip_norm=0.5, micro_batch_size=4)
    result = own.fit(parts, train, valid)
    expected = plain_loop(train, 2, clip_norm=0.5)
    assert_close(result.model, expected)
    logits, targets = expected(valid.dataset.tensors[0]), valid.dataset.tensors[1]
    assert result.metrics["valid/loss"] == pytest.approx(F.cross_entropy(logits, targets).item())
    accuracy = (logits.argmax(1) == targets).float().mean().item()
    assert result.metrics["valid/accuracy"] == pytest.approx(accuracy)
    trained = learner(model=result.model, step=scored)
    torch.testing.assert_close(own.predict(trained, valid), logits)
    if workers > 1:
        assert_over_nccl(events)


class LocalSteps(rt.Strategy):
    shares_gradients = replicated = False

    def agree(self, peers):
        for parameter in peers.model.parameters():
            peers.all_reduce(parameter.data)
            parameter.data /= peers.world_size


def test_a_strategy_with_sums_of_its_own_averages_what_each_worker_has_learnt(trainer):
    result = trainer(workers=2, strategy=LocalSteps()).fit(learner(), loader())
    halves = [
        plain_loop([[tensor[half] for tensor in batch] for batch in loader()]).state_dict()
        for half in (slice(8), slice(8, 16))
    ]
    helpers.assert_close(
        result.model, {k: (v + halves[1][k]) / 2 for k, v in halves[0].items()}, 1e-5
    )


def wide():
    """Its gradients fill several buckets, and one parameter gets none."""
    torch.manual_seed(0)
    sizes = [(16, 600), (600, 600), (600, 600), (600, 4)]
    model = nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(*size), nn.Tanh())))
    model.unused = nn.Parameter(torch.ones(3))
    return model


@pytest.mark.parametrize("size", [None, 3], ids=["whole", "pieces"])
def test_buckets_that_leave_during_the_backward_pass_give_the_same_sums(trainer, size):
    result = trainer(workers=2).fit(learner(model=wide, micro_batch_size=size), loader(81))
    assert_close(result.model, plain_loop(loader(81), model=wide))


def test_a_worker_without_a_piece_keeps_the_order_of_buckets_and_buffers(trainer):
    def counting():
        model = wide()
        model.register_buffer("calls", torch.zeros(()))
        model.register_forward_hook(lambda model, *_: (model.calls.add_(1), None)[1])
        return model

    result = trainer(workers=2, epochs=2).fit(learner(model=counting), loader(49))
    assert_close(result.model, plain_loop(loader(49), 2, model=counting))


def test_gradients_that_a_backward_of_the_users_keeps_are_not_overwritten(trainer):
    held = {}

    def step(model, batch):
        held["parameters"] = [p for name, p in model.named_parameters() if name != "unused"]
        return gpus.step(model, batch)

    def twice(loss):
        (3 * loss).backward(retain_graph=True)
        first = [parameter.grad for parameter in held["parameters"]]
        for parameter in held["parameters"]:
            parameter.grad = None
        (2 * loss).backward()
        for parameter, gradient in zip(held["parameters"], first, strict=True):
            parameter.grad = gradient - parameter.grad

    result = trainer(workers=2).fit(learner(model=wide, step=step, backward=twice), loader(64))
    assert_close(result.model, plain_loop(loader(64), model=wide))


@pytest.mark.parametrize("precision", gpus.HALF)
def test_deterministic_gives_the_same_bits_on_any_count(trainer, precision):
    def fit(workers):
        noisy = learner(model=lambda: network(0.3), precision=precision, micro_batch_size=3)
        return trainer(workers=workers, deterministic=True).fit(noisy, loader(shuffle=True))

    here, there = fit(0), fit(4)
    helpers.assert_same_bits(there.model, here.model)
    assert there.history == here.history


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "fsdp"])
def test_a_resume_gives_the_same_bits(trainer, strategy):
    def fit(name, *more):
        noisy = learner(model=lambda: nn.Sequential(wide(), nn.Dropout(0.2)), ema=0.9)
        own = trainer(name=name, workers=3, strategy=strategy, callbacks=list(more))
        return own.fit(noisy, loader(shuffle=True), loader(37))

    whole = fit("whole")
    fit("broken", helpers.stop_at(3))
    resumed = fit("broken")
    helpers.assert_same_bits(resumed.model, whole.model)
    assert resumed.history == whole.history


def normed(kind):
    return lambda: nn.Sequential(network(), kind(4))


def test_sync_batch_norm_is_one_batch_norm_over_the_whole_batch(trainer):
    parts = learner(model=normed(nn.SyncBatchNorm), batch_scope="local")  # torch's own.
    result = trainer(workers=2).fit(parts, loader(), loader(37))
    assert_close(result.model, plain_loop(loader(), model=normed(nn.BatchNorm1d)))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_batch_norm_sees_the_global_batch_with_uneven_ranks_and_in_a_replay(trainer, strategy):
    def model():
        return nn.Sequential(nn.BatchNorm1d(16), network(), nn.SyncBatchNorm(4))

    own, parts = trainer(workers=3, strategy=strategy), learner(model=model)
    assert_close(own.fit(parts, loader(52)).model, plain_loop(loader(52), model=model))
    replay = own.replay(parts, loader(52), 3)
    assert replay.loss == pytest.approx(replay.recorded_loss, rel=1e-5)


def tabled():
    model = network()
    model.register_buffer("table", torch.ones(1 << 17))
    return model


def test_a_large_buffer_that_starts_to_change_is_shared_from_then_on(trainer):
    def changing(model, batch):
        context = rt.context()
        assert model.table[-1] == 1 + max(context.step - 3, 0)
        model.table.data[-1] += (context.step >= 3) * (1 + context.rank)
        return gpus.step(model, batch)

    result = trainer(workers=2).fit(learner(model=tabled, step=changing), loader())
    assert result.model.table[-1] == 7


def test_a_large_buffer_that_on_start_fills_on_one_worker_reaches_the_others(trainer):
    class Filling(rt.Callback):
        def on_start(self, context):
            context.model.table += context.rank == 0

        def on_step_end(self, context):
            assert context.model.table[-1] == 2

    result = trainer(workers=2, callbacks=[Filling()]).fit(learner(model=tabled), loader())
    assert result.model.table[-1] == 2


def test_what_lay_on_the_drivers_gpu_lands_on_each_workers_own(trainer):
    model, weights = network().cuda(), torch.tensor([1.0, 1.0, 1.0, 1.0], device="cuda")
    shift, device = nn.Parameter(torch.zeros(4, device="cuda")), weights.device

    def own(model, batch):
        assert weights.device == shift.device == device == rt.context().device
        return F.cross_entropy(model(batch[0]) + shift, batch[1], weights)

    def look(context):
        others = set(range(torch.cuda.device_count())) - {context.device.index}
        assert not any(map(torch.cuda.max_memory_allocated, others))

    trainer(workers=3, callbacks=[helpers.At(1, look)]).fit(
        learner(model=model, step=own), loader()
    )
    assert model[0].weight.device == device
    assert_close(model.cpu(), plain_loop(loader()))


def test_the_scripts_switches_reach_the_workers_and_leave_with_the_call(trainer):
    import torch._inductor.config as inductor

    def switches():
        import torch._inductor.config as inductor

        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        precisions = cuda.matmul.fp32_precision, cudnn.conv.fp32_precision
        return *precisions, cudnn.enabled, cuda.flash_sdp_enabled(), inductor.max_autotune

    def fit():
        expected = switches()

        def look(context):
            assert switches() == expected

        trainer(workers=2, callbacks=[helpers.At(1, look)]).fit(learner(), loader(16))
        return expected

    with TorchSettings.current().applied(), inductor.patch(max_autotune=True):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.cudnn.enabled = False
        torch.backends.cuda.enable_flash_sdp(False)
        changed = fit()
    assert all(one != other for one, other in zip(fit(), changed, strict=True))


def test_a_loss_that_is_not_finite_is_blamed_on_its_worker(trainer):
    def spoiling(model, batch):
        return gpus.step(model, batch) * (torch.nan if rt.context().rank == 1 else 1)

    with pytest.raises(rt.TrainingError) as caught:
        trainer(workers=3).fit(learner(step=spoiling, on_nonfinite="raise"), loader())
    assert caught.value.rank == 1


@pytest.mark.parametrize("lockstep", [False, True])
def test_an_error_on_one_worker_is_named_and_the_run_is_saved(trainer, tmp_path, lockstep):
    def failing(model, batch):
        context = rt.context()
        if (context.step, context.rank) == (4, 1) and helpers.once(tmp_path / "failed"):
            fault_injection.fail()
        return gpus.step(model, batch)

    scope = "local" if lockstep else "global"  # torch's own SyncBatchNorm turns lockstep on.
    parts = learner(model=normed(nn.SyncBatchNorm), step=failing, batch_scope=scope)
    with pytest.raises(rt.TrainingError, match="the first time") as caught:
        trainer(name="r", workers=2).fit(parts, loader())
    assert caught.value.rank == 1
    assert rt.open_run(tmp_path / "runs/r").checkpoint().step == 3
    resumed, whole = (trainer(name=name, workers=2).fit(parts, loader()) for name in "rw")
    helpers.assert_same_bits(resumed.model, whole.model)


@gpus.simulated
@pytest.mark.parametrize("strategy", ["zero1", LocalSteps()])
def test_a_normal_end_aborts_no_sum_that_the_host_has_not_seen_end(trainer, tmp_path, strategy):
    notes = helpers.Notes(tmp_path / "notes")

    def watch(context):
        import fakecuda

        fakecuda.before_abort[:] = [lambda unseen: notes.add(os.getpid(), int(unseen))]

    own = trainer(workers=2, strategy=strategy, checkpoints=None, callbacks=[helpers.At(1, watch)])
    own.fit(learner(), loader())
    helpers.wait_until(lambda: len(dict(notes.rows())) == 2)
    assert not any(unseen for _, unseen in notes.rows())
