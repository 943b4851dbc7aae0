"""Trains on several GPUs on Ray, against a plain loop on one GPU or an uninterrupted run."""

import os

import fault_injection
import gpus
import helpers
import pytest
import torch
import torch.nn.functional as F
from gpus import assert_close, learner, loader, network, plain_loop, wide_network
from torch import nn
from torchmetrics import Accuracy

import raytrainer as rt
from raytrainer.runtime.process_setup import TorchSettings


def assert_over_nccl(events):
    assert "NCCL" in str(events.of(rt.RunStarted))


@pytest.mark.parametrize(
    ("strategy", "workers"),
    [
        *((strategy, 3) for strategy in ("ddp", "zero1", "main", rt.Strategy(), "fsdp")),
        *((strategy, 1) for strategy in ("ddp", "zero1", "fsdp")),
    ],
)
def test_training_validation_and_predictions_match_a_plain_loop(trainer, strategy, workers):
    def scoring_step(model, batch):
        logits = model(batch[0])
        return rt.Output(F.cross_entropy(logits, batch[1]), preds=logits, targets=batch[1])

    train, valid, events = loader(98), loader(37), helpers.Events()
    metrics = {"accuracy": Accuracy("multiclass", num_classes=4)}
    gpu_trainer = trainer(
        workers=workers, strategy=strategy, epochs=2, metrics=metrics, progress=events
    )
    gpu_learner = learner(step=scoring_step, clip_norm=0.5, micro_batch_size=4)
    result = gpu_trainer.fit(gpu_learner, train, valid)
    expected = plain_loop(train, 2, clip_norm=0.5)
    assert_close(result.model, expected)
    logits, targets = expected(valid.dataset.tensors[0]), valid.dataset.tensors[1]
    assert result.metrics["valid/loss"] == pytest.approx(F.cross_entropy(logits, targets).item())
    accuracy = (logits.argmax(1) == targets).float().mean().item()
    assert result.metrics["valid/accuracy"] == pytest.approx(accuracy)
    trained = learner(model=result.model, step=scoring_step)
    torch.testing.assert_close(gpu_trainer.predict(trained, valid), logits)
    if workers > 1:
        assert_over_nccl(events)


class LocalSteps(rt.Strategy):
    """Local SGD: each worker steps alone, and the weights are averaged when they must agree."""

    shares_gradients = replicated = False

    def agree(self, peers):
        for parameter in peers.model.parameters():
            peers.all_reduce(parameter.data)
            parameter.data /= peers.world_size


def test_custom_strategy_averages_the_workers_weights(trainer):
    result = trainer(workers=2, strategy=LocalSteps()).fit(learner(), loader())
    halves = [
        plain_loop([[tensor[half] for tensor in batch] for batch in loader()]).state_dict()
        for half in (slice(8), slice(8, 16))
    ]
    helpers.assert_close(
        result.model, {k: (v + halves[1][k]) / 2 for k, v in halves[0].items()}, 1e-5
    )


@pytest.mark.parametrize("size", [None, 3], ids=["unsplit", "microbatches"])
def test_buckets_reduced_during_backward_match_a_plain_loop(trainer, size):
    result = trainer(workers=2).fit(learner(model=wide_network, micro_batch_size=size), loader(81))
    assert_close(result.model, plain_loop(loader(81), model=wide_network))


def test_worker_without_a_microbatch_keeps_the_order_of_collectives(trainer):
    def counting():
        model = wide_network()
        model.register_buffer("calls", torch.zeros(()))
        model.register_forward_hook(lambda model, *_: (model.calls.add_(1), None)[1])
        return model

    result = trainer(workers=2, epochs=2).fit(learner(model=counting), loader(49))
    assert_close(result.model, plain_loop(loader(49), 2, model=counting))


def test_gradients_kept_by_a_custom_backward_are_not_overwritten(trainer):
    captured = {}

    def step(model, batch):
        captured["parameters"] = [p for name, p in model.named_parameters() if name != "unused"]
        return gpus.step(model, batch)

    def backward_twice(loss):
        (3 * loss).backward(retain_graph=True)
        first = [parameter.grad for parameter in captured["parameters"]]
        for parameter in captured["parameters"]:
            parameter.grad = None
        (2 * loss).backward()
        for parameter, gradient in zip(captured["parameters"], first, strict=True):
            parameter.grad = gradient - parameter.grad

    result = trainer(workers=2).fit(
        learner(model=wide_network, step=step, backward=backward_twice), loader(64)
    )
    assert_close(result.model, plain_loop(loader(64), model=wide_network))


@pytest.mark.parametrize("precision", gpus.HALF)
def test_deterministic_gives_the_same_bits_on_any_number_of_workers(trainer, precision):
    def fit(workers):
        noisy = learner(model=lambda: network(0.3), precision=precision, micro_batch_size=3)
        return trainer(workers=workers, deterministic=True).fit(noisy, loader(shuffle=True))

    in_process, on_ray = fit(0), fit(4)
    helpers.assert_same_bits(on_ray.model, in_process.model)
    assert on_ray.history == in_process.history


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "fsdp"])
def test_resume_gives_the_same_bits(trainer, strategy):
    def fit(name, *callbacks):
        noisy = learner(model=lambda: nn.Sequential(wide_network(), nn.Dropout(0.2)), ema=0.9)
        gpu_trainer = trainer(name=name, workers=3, strategy=strategy, callbacks=list(callbacks))
        return gpu_trainer.fit(noisy, loader(80, shuffle=True), loader(21))

    expected = fit("uninterrupted")
    fit("resumed", helpers.stop_at(3))
    resumed = fit("resumed")
    helpers.assert_same_bits(resumed.model, expected.model)
    assert resumed.history == expected.history


def with_norm(norm):
    return lambda: nn.Sequential(network(), norm(4))


def test_sync_batch_norm_matches_batch_norm_on_the_global_batch(trainer):
    gpu_learner = learner(
        model=with_norm(nn.SyncBatchNorm), batch_scope="local"
    )  # This keeps torch's layer.
    result = trainer(workers=2).fit(gpu_learner, loader(), loader(37))
    assert_close(result.model, plain_loop(loader(), model=with_norm(nn.BatchNorm1d)))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_batch_norm_sees_the_global_batch_with_uneven_ranks_and_in_a_replay(trainer, strategy):
    def model():
        return nn.Sequential(nn.BatchNorm1d(16), network(), nn.SyncBatchNorm(4))

    gpu_trainer, gpu_learner = trainer(workers=3, strategy=strategy), learner(model=model)
    assert_close(
        gpu_trainer.fit(gpu_learner, loader(52)).model, plain_loop(loader(52), model=model)
    )
    replay = gpu_trainer.replay(gpu_learner, loader(52), 3)
    assert replay.loss == pytest.approx(replay.recorded_loss, rel=1e-5)


def test_buffers_come_from_the_first_rank_with_a_loss_as_that_rank_and_their_shapes_change(trainer):
    sources, lengths = [0, 0, 1, 1, 2, 0, 0, 0], [1, 1, 1, 1, 1, 3, 3, 1]

    def model():
        model = network()
        model.register_buffer("mark", torch.zeros(1))
        return model

    def marking(model, batch):
        context = rt.context()
        if context.rank == 0:  # The other ranks keep the old shape.
            model.mark = model.mark.new_empty(lengths[context.step - 1])
        model.mark.fill_(10 * context.step + context.rank)
        return gpus.step(model, batch) if context.rank >= sources[context.step - 1] else None

    class ChecksMark(rt.Callback):
        def on_step_end(self, context):
            mark = 10 * context.step + sources[context.step - 1]
            assert context.model.mark.tolist() == [mark] * lengths[context.step - 1]

    marking_learner = learner(model=model, step=marking, batch_scope="local")
    result = trainer(workers=3, callbacks=[ChecksMark()]).fit(marking_learner, loader())
    assert result.model.mark.tolist() == [80]


def model_with_large_buffer():
    model = network()
    model.register_buffer("table", torch.ones(1 << 17))
    return model


def test_large_buffer_is_broadcast_once_it_starts_to_change(trainer):
    def changing(model, batch):
        context = rt.context()
        assert model.table[-1] == 1 + max(context.step - 3, 0)
        model.table.data[-1] += (context.step >= 3) * (1 + context.rank)
        return gpus.step(model, batch)

    result = trainer(workers=2).fit(learner(model=model_with_large_buffer, step=changing), loader())
    assert result.model.table[-1] == 7


def test_large_buffer_filled_on_rank_0_in_on_start_reaches_all_ranks(trainer):
    class FillOnRank0(rt.Callback):
        def on_start(self, context):
            context.model.table += context.rank == 0

        def on_step_end(self, context):
            assert context.model.table[-1] == 2

    result = trainer(workers=2, callbacks=[FillOnRank0()]).fit(
        learner(model=model_with_large_buffer), loader()
    )
    assert result.model.table[-1] == 2


def test_tensors_on_the_drivers_gpu_move_to_each_workers_gpu(trainer):
    model, weights = network().cuda(), torch.tensor([1.0, 1.0, 1.0, 1.0], device="cuda")
    shift, device = nn.Parameter(torch.zeros(4, device="cuda")), weights.device

    def weighted_step(model, batch):
        assert weights.device == shift.device == device == rt.context().device
        return F.cross_entropy(model(batch[0]) + shift, batch[1], weights)

    def check(context):
        others = set(range(torch.cuda.device_count())) - {context.device.index}
        assert not any(map(torch.cuda.max_memory_allocated, others))

    trainer(workers=3, callbacks=[helpers.At(1, check)]).fit(
        learner(model=model, step=weighted_step), loader()
    )
    assert model[0].weight.device == device
    assert_close(model.cpu(), plain_loop(loader()))


def test_torch_flags_reach_the_workers_and_last_for_one_call(trainer):
    import torch._inductor.config as inductor

    def torch_flags():
        import torch._inductor.config as inductor

        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        precisions = cuda.matmul.fp32_precision, cudnn.conv.fp32_precision
        return *precisions, cudnn.enabled, cuda.flash_sdp_enabled(), inductor.max_autotune

    def fit():
        expected = torch_flags()

        def check(context):
            assert torch_flags() == expected

        trainer(workers=2, callbacks=[helpers.At(1, check)]).fit(learner(), loader(16))
        return expected

    with TorchSettings.current().applied(), inductor.patch(max_autotune=True):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.cudnn.enabled = False
        torch.backends.cuda.enable_flash_sdp(False)
        changed = fit()
    assert all(one != other for one, other in zip(fit(), changed, strict=True))


def test_nonfinite_loss_names_its_rank(trainer):
    def nan_on_rank_1(model, batch):
        return gpus.step(model, batch) * (torch.nan if rt.context().rank == 1 else 1)

    with pytest.raises(rt.TrainingError) as caught:
        trainer(workers=3).fit(learner(step=nan_on_rank_1, on_nonfinite="raise"), loader())
    assert caught.value.rank == 1


@pytest.mark.parametrize("lockstep", [False, True])
def test_error_on_one_worker_is_reported_and_the_run_is_saved(trainer, tmp_path, lockstep):
    def failing(model, batch):
        context = rt.context()
        if (context.step, context.rank) == (4, 1) and helpers.once(tmp_path / "failed"):
            fault_injection.fail()
        return gpus.step(model, batch)

    scope = "local" if lockstep else "global"  # torch's SyncBatchNorm turns lockstep on.
    gpu_learner = learner(model=with_norm(nn.SyncBatchNorm), step=failing, batch_scope=scope)
    with pytest.raises(rt.TrainingError, match="the first time") as caught:
        trainer(name="r", workers=2).fit(gpu_learner, loader())
    assert caught.value.rank == 1
    assert rt.open_run(tmp_path / "runs/r").checkpoint().step == 3
    resumed, expected = (trainer(name=name, workers=2).fit(gpu_learner, loader()) for name in "rw")
    helpers.assert_same_bits(resumed.model, expected.model)


@gpus.simulated_only
@pytest.mark.parametrize("strategy", ["zero1", LocalSteps()])
def test_normal_end_aborts_no_pending_collective(trainer, tmp_path, strategy):
    notes = helpers.Notes(tmp_path / "notes")

    def record_aborts(context):
        import fakecuda

        fakecuda.before_abort[:] = [lambda is_pending: notes.add(os.getpid(), int(is_pending))]

    gpu_trainer = trainer(
        workers=2, strategy=strategy, checkpoints=None, callbacks=[helpers.At(1, record_aborts)]
    )
    gpu_trainer.fit(learner(), loader())
    helpers.wait_until(lambda: len(dict(notes.rows())) == 2)
    assert not any(is_pending for _, is_pending in notes.rows())
