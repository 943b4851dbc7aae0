"""Trains on one GPU, against a plain loop or an uninterrupted run. Needs neither Ray nor MLflow."""

import copy
import os
import threading

import gpus
import helpers
import pytest
import torch
import torch.nn.functional as F
from gpus import HALF, assert_close, learner, loader, network, plain_loop, step
from torch import nn
from torch.utils.data import DataLoader

import raytrainer as rt
from raytrainer.distributed.buffers import StepBufferTracker
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.utils import device as devices

pytestmark = gpus.needs_gpu


@pytest.fixture
def on_gpu(trainer):
    return lambda **settings: trainer(device="cuda", **settings)


@pytest.mark.parametrize(
    "settings",
    [{}, {"micro_batch_size": 5}, {"clip_norm": 0.1}],
    ids=["unsplit", "microbatches", "clip"],
)
def test_weights_and_validation_match_a_plain_loop(on_gpu, settings):
    train, valid = loader(100), loader(37)
    result = on_gpu(epochs=2).fit(learner(**settings), train, valid)
    expected = plain_loop(train, 2, clip_norm=settings.get("clip_norm"))
    assert_close(result.model, expected)
    inputs, targets = valid.dataset.tensors
    loss = F.cross_entropy(expected(inputs), targets).item()
    assert result.metrics["valid/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("precision", HALF)
def test_half_precision_matches_a_plain_loop_under_autocast(on_gpu, precision):
    dtypes = set()

    def spy(model, batch):
        logits = model(batch[0])
        dtypes.add(logits.dtype)
        return F.cross_entropy(logits, batch[1])

    result = on_gpu().fit(learner(step=spy, precision=precision), loader())
    assert dtypes == {HALF[precision]}
    expected = plain_loop(loader(), 1, precision)
    assert_close(result.model, expected)


def test_fp16_skips_overflows_until_the_scale_fits(on_gpu):
    steep = learner(step=lambda *args: step(*args) * 100, precision="fp16", clip_norm=1.0)
    result = on_gpu(epochs=4).fit(steep, loader())
    skipped = rt.open_run(result.path).steps()["skipped"].to_pylist()
    assert skipped[0]
    assert not skipped[-1]
    assert all(parameter.isfinite().all() for parameter in result.model.parameters())


@pytest.mark.parametrize("precision", ["fp32", *HALF])
def test_mid_epoch_resume_gives_the_same_bits(on_gpu, precision):
    def fit(name, steps):
        noisy = learner(
            model=lambda: network(dropout=0.3),
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=True),
            precision=precision,
            ema=0.9,
        )
        return on_gpu(name=name, max_steps=steps).fit(noisy, loader(shuffle=True))

    expected = fit("uninterrupted", 20)
    fit("resumed", 11)
    resumed = fit("resumed", 20)
    helpers.assert_same_bits(resumed.model, expected.model)
    assert resumed.metrics == expected.metrics


def test_model_returns_to_its_original_device_and_predicts_in_order(on_gpu):
    model = network()
    before = copy.deepcopy(model)
    gpu_learner = learner(model=model, predict_step=lambda model, batch: model(batch[0]))
    trainer, data = on_gpu(), loader(37)
    trainer.fit(gpu_learner, data)
    assert model[0].weight.is_cpu
    assert not torch.equal(model[0].weight, before[0].weight)
    torch.testing.assert_close(trainer.predict(gpu_learner, data), model(data.dataset.tensors[0]))


def test_loss_weight_on_the_device_acts_like_a_number_even_if_zero(on_gpu):
    def fit_with_weight(convert):
        def weighted_step(model, batch):
            mask = batch[1] == 0
            losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
            return rt.Output((losses * mask).sum() / mask.sum(), weight=convert(mask.sum()))

        return on_gpu().fit(learner(step=weighted_step, micro_batch_size=2), loader(), loader(37))

    with_tensor, with_int = fit_with_weight(lambda count: count), fit_with_weight(int)
    assert_close(with_tensor.model, with_int.model)
    assert with_tensor.metrics == pytest.approx(with_int.metrics)


@pytest.mark.parametrize("loss", ["constant", "none", "nan"])
def test_output_of_a_microbatch_with_zero_loss_weight_is_ignored(on_gpu, loss):
    def masked(model, batch):
        mask = batch[1] == 0
        logits, targets = model(batch[0])[mask], batch[1][mask]
        losses = {"constant": logits.new_zeros(()), "none": None}
        mean = F.cross_entropy(logits, targets)
        mean = mean if len(targets) else losses.get(loss, mean)
        return rt.Output(mean, preds=logits, targets=targets, weight=mask.sum())

    metrics = {"max": lambda output: output.preds.max()}  # It raises on empty predictions.
    result = on_gpu(metrics=metrics).fit(learner(step=masked, micro_batch_size=2), loader())
    assert_close(result.model, plain_loop(loader(), step=lambda *args: masked(*args).loss))


def test_negative_loss_weight_on_the_device_is_rejected(on_gpu):
    negative = learner(step=lambda *args: rt.Output(step(*args), weight=-args[1][1].new_ones(())))
    with pytest.raises(rt.ConfigError, match="weight"):
        on_gpu().fit(negative, loader())


class Pair:
    """A batch that moves itself, as a graph or a tokenizer's output does."""

    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def to(self, device):
        return Pair(self.inputs.to(device), self.targets.to(device))


def test_batches_that_move_themselves_are_not_overwritten_while_in_use(on_gpu):
    def pair_step(model, batch):
        return step(model, [batch.inputs, batch.targets])

    train, valid = (DataLoader([Pair(*b) for b in loader(n)], None) for n in (128, 96))
    result = on_gpu().fit(learner(step=pair_step), train, valid)
    expected = on_gpu().fit(learner(), loader(), loader(96))
    assert_close(result.model, expected.model)
    assert result.metrics == pytest.approx(expected.metrics)


@pytest.mark.parametrize(
    "restride",
    [
        lambda inputs: inputs[:, :1].expand(-1, 16),
        lambda inputs: inputs.flatten().unfold(0, 16, 1)[:16],
        lambda inputs: inputs.t(),
    ],
    ids=["expanded", "overlapping", "transposed"],
)
def test_batch_may_have_any_strides(on_gpu, restride):
    batches = [[restride(inputs), targets] for inputs, targets in loader()]
    result = on_gpu().fit(learner(), DataLoader(batches, None))
    assert_close(result.model, plain_loop(batches))


def test_batches_are_pinned_off_the_training_thread(on_gpu, monkeypatch):
    threads, pin = set(), torch.Tensor.pin_memory

    def spy(tensor, *args):
        threads.add(threading.current_thread())
        return pin(tensor, *args)

    monkeypatch.setattr(torch.Tensor, "pin_memory", spy)
    on_gpu().fit(learner(), loader(pin_memory=True), loader(pin_memory=True))
    assert threads
    assert threading.current_thread() not in threads


class RunningSums(rt.Callback):
    """Keeps one tensor on the device and one on the host."""

    def __init__(self):
        self.state = {"device": None, "host": torch.zeros(2)}

    def on_step_end(self, context):
        bias, total = context.model[0].bias.detach(), self.state["device"]
        self.state["device"] = bias.clone() if total is None else total + bias
        self.state["host"] = self.state["host"] + torch.ones(2)
        assert context.optimizer.param_groups[0]["lr"].is_cuda

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class GlobalStateOptimizer(torch.optim.Optimizer):
    """An optimizer with state that belongs to no parameter."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": torch.tensor(0.1, device="cuda")})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        last = group["params"][-1].grad
        self.state["seen"] = self.state.get("seen", torch.ones_like(last)) + last.square()
        for parameter in group["params"]:
            parameter -= parameter.grad * group["lr"] / self.state["seen"].mean()


def test_resume_restores_user_tensors_to_their_devices(on_gpu):
    def fit(name, steps):
        callback = RunningSums()
        trainer = on_gpu(name=name, max_steps=steps, callbacks=[callback])
        return trainer.fit(
            learner(optimizer=lambda model: GlobalStateOptimizer(model)), loader()
        ), callback.state

    expected, state = fit("uninterrupted", 8)
    fit("resumed", 3)
    resumed, resumed_state = fit("resumed", 8)
    helpers.assert_same_bits(resumed.model, expected.model)
    helpers.assert_same_bits(resumed_state, state)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(16, 3 * 64), nn.Linear(64, 4)
        self.positions = nn.Parameter(torch.randn(8 if gpus.SIMULATED else 2048, 16))

    def forward(self, inputs):
        parts = self.inner(inputs[:, None] + self.positions)[:, None].chunk(3, -1)
        return self.outer(F.scaled_dot_product_attention(*parts).mean((1, 2)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_deterministic_forces_deterministic_attention_kernels(on_gpu, precision):
    warn_only = set()

    def spy(model, batch):
        loss = step(model, batch)
        loss.register_hook(
            lambda _: warn_only.add(torch.is_deterministic_algorithms_warn_only_enabled())
        )
        return loss

    gpu_learner = learner(model=Attention, step=spy, precision=precision, micro_batch_size=4)
    first, second = (on_gpu(deterministic=True).fit(gpu_learner, loader()) for _ in range(2))
    assert warn_only == {False}
    helpers.assert_same_bits(first.model, second.model)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.filterwarnings("ignore:put_ does not have")
def test_deterministic_warns_once_about_a_nondeterministic_kernel(on_gpu):
    def step_with_put(model, batch):
        batch[0].new_zeros(4).put_(batch[1][:1], batch[0][0, :1])
        return step(model, batch)

    events = helpers.Events()
    gpu_learner = learner(step=step_with_put, micro_batch_size=8)
    result = on_gpu(deterministic=True, progress=events).fit(gpu_learner, loader())
    assert_close(result.model, plain_loop(loader()))
    assert str(events).count("put_ does not have a deterministic implementation, so two") == 1


@gpus.real_only
@pytest.mark.parametrize("deterministic", [False, True])
def test_cuda_graphs_do_not_overwrite_earlier_microbatch_gradients(on_gpu, deterministic):
    gpu_learner = learner(compile={"mode": "reduce-overhead"}, micro_batch_size=4)
    result = on_gpu(deterministic=deterministic).fit(gpu_learner, loader(), loader(32))
    assert_close(result.model, plain_loop(loader()))


class LargeBufferModel(nn.Module):
    """A model whose large buffer is constant until the fourth call."""

    def __init__(self):
        super().__init__()
        self.inner = network()
        self.register_buffer("table", torch.ones(1 << 17))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        self.table.data[:16] += 0.1 * (self.calls > 3)
        return self.inner(inputs * self.table[:16].clone())


@pytest.mark.parametrize("failing_step", [2, 4, 6])
def test_failed_step_is_rolled_back_in_a_large_buffer(on_gpu, tmp_path, failing_step):
    def failing(model, batch):
        loss = step(model, batch)
        if rt.context().step == failing_step and helpers.once(tmp_path / "failed"):
            raise RuntimeError("the first time")
        return loss

    gpu_learner = learner(model=LargeBufferModel, step=failing)
    with pytest.raises(rt.TrainingError, match="the first time"):
        on_gpu(name="r").fit(gpu_learner, loader())
    assert_close(
        on_gpu(name="r").fit(gpu_learner, loader()).model,
        plain_loop(loader(), model=LargeBufferModel),
    )


def test_skipped_step_is_rolled_back_in_a_large_buffer_that_a_hook_changed(on_gpu):
    def changing(model, batch):
        if rt.context().step != 3:
            return step(model, batch)
        model.table.data.add_(1)
        return step(model, batch) * torch.nan

    double = helpers.At(2, lambda context: context.model.table.mul_(2))
    gpu_learner = learner(model=LargeBufferModel, step=changing)
    result = on_gpu(max_steps=3, callbacks=[double]).fit(gpu_learner, loader())
    assert result.model.table.unique().tolist() == [2]


@pytest.mark.parametrize("how", ["skipped", "raised"])
def test_large_buffer_that_cannot_be_restored_is_never_saved(on_gpu, tmp_path, how):
    def changing(model, batch):
        if rt.context().step != 3:
            return step(model, batch)
        model.table.data.add_(1)
        return step(model, batch) * torch.nan if how == "skipped" else 1 / 0

    double = helpers.At(2, lambda context: context.model.table.data.mul_(2))
    trainer = on_gpu(name="r", max_steps=3, callbacks=[double])
    with pytest.raises(rt.RaytrainerError, match=r"`\.data`" if how == "skipped" else "by zero"):
        trainer.fit(learner(model=LargeBufferModel, step=changing), loader())
    assert rt.open_run(tmp_path / "runs/r").checkpoints == []


def test_layer_can_be_frozen_after_a_large_buffer_has_changed(on_gpu):
    freeze = helpers.At(6, lambda context: context.model.inner[0].requires_grad_(False))
    result = on_gpu(callbacks=[freeze]).fit(learner(model=LargeBufferModel), loader())
    helpers.assert_same_bits(
        {"": result.model.table}, {"": plain_loop(loader(), model=LargeBufferModel).table}
    )


@pytest.mark.parametrize(
    "change",
    [lambda t: t[:2042].neg_(), lambda t: t[: 1021 * 512].zero_(), lambda t: t.copy_(t.roll(1021))],
    ids=["signs", "zeros", "moved"],
)
def test_checksum_detects_regular_changes_to_a_large_buffer(change):
    model = nn.Module()
    model.register_buffer("table", torch.ones(1021 * 1024, device="cuda"))
    model.table[-1] = 2
    buffers = StepBufferTracker(model, pytest.fail)
    buffers.choose_constant_buffers(ProcessGroup())
    assert not float(buffers.has_constant_changed())
    change(model.table.data)
    assert float(buffers.has_constant_changed())


def test_generic_accelerator_trains(on_gpu, monkeypatch, request):
    """A GPU stands in for a device without special support, such as `"mps"`."""
    monkeypatch.setattr(devices, "CudaAccelerator", devices.Accelerator)
    for name in ("stream", "Stream", "empty_cache", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(name))
    devices.accelerator_for.cache_clear()
    request.addfinalizer(devices.accelerator_for.cache_clear)
    result = on_gpu().fit(learner(micro_batch_size=5), loader(), loader(37))
    assert_close(result.model, plain_loop(loader()))
    assert type(devices.accelerator_for(torch.device("mps"))) is devices.Accelerator


def test_fsdp_with_offload_matches_a_plain_loop(on_gpu):
    def check_offloaded(context):
        (state, *_) = context.optimizer.state.values()
        assert state["momentum_buffer"].is_cpu

    trainer = on_gpu(
        strategy=rt.FSDP(offload=True), epochs=2, callbacks=[helpers.At(1, check_offloaded)]
    )
    result = trainer.fit(learner(clip_norm=0.5), loader(50), loader(9))
    assert_close(result.model, plain_loop(loader(50), 2, clip_norm=0.5))


def test_replay_profiler_and_lr_finder_work(on_gpu):
    dropout_learner = learner(model=lambda: network(dropout=0.5), micro_batch_size=5)
    trainer = on_gpu(epochs=2, profile=range(2, 4))
    result = trainer.fit(dropout_learner, loader(shuffle=True))
    assert os.listdir(f"{result.path}/profiles") == ["steps-2-3-worker-0.json"]
    replay = trainer.replay(dropout_learner, loader(shuffle=True), 11)
    assert [replay.loss, replay.run()] == pytest.approx([replay.recorded_loss] * 2, rel=1e-5)
    assert replay.pieces[0].batch[0].is_cuda
    model = network()
    assert trainer.find_lr(learner(model=model), loader(), low=1e-3, steps=30).suggestion > 1e-2
    assert model[0].weight.is_cpu
    helpers.assert_same_bits(model, network())
