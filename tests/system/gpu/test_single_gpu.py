"""The engine on one GPU. These need neither Ray nor MLflow, and skip without a GPU."""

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

pytestmark = gpus.needed


@pytest.fixture
def on_gpu(trainer):
    return lambda **settings: trainer(device="cuda", **settings)


@pytest.mark.parametrize(
    "settings", [{}, {"micro_batch_size": 5}, {"clip_norm": 0.1}], ids=["whole", "pieces", "clip"]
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
    kinds = set()

    def watched(model, batch):
        logits = model(batch[0])
        kinds.add(logits.dtype)
        return F.cross_entropy(logits, batch[1])

    result = on_gpu().fit(learner(step=watched, precision=precision), loader())
    assert kinds == {HALF[precision]}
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
def test_a_resume_within_an_epoch_gives_the_same_bits(on_gpu, precision):
    def fit(name, steps):
        noisy = learner(
            model=lambda: network(dropout=0.3),
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=True),
            precision=precision,
            ema=0.9,
        )
        return on_gpu(name=name, max_steps=steps).fit(noisy, loader(shuffle=True))

    whole = fit("whole", 20)
    fit("broken", 11)
    resumed = fit("broken", 20)
    helpers.assert_same_bits(resumed.model, whole.model)
    assert resumed.metrics == whole.metrics


def test_a_model_comes_back_on_its_own_device_and_predicts_in_order(on_gpu):
    model = network()
    before = copy.deepcopy(model)
    own = learner(model=model, predict_step=lambda model, batch: model(batch[0]))
    trainer, data = on_gpu(), loader(37)
    trainer.fit(own, data)
    assert model[0].weight.is_cpu
    assert not torch.equal(model[0].weight, before[0].weight)
    torch.testing.assert_close(trainer.predict(own, data), model(data.dataset.tensors[0]))


def test_a_weight_on_the_device_counts_as_a_number_does_also_when_it_is_zero(on_gpu):
    def weighing(convert):
        def weighed(model, batch):
            kept = batch[1] == 0
            losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
            return rt.Output((losses * kept).sum() / kept.sum(), weight=convert(kept.sum()))

        return on_gpu().fit(learner(step=weighed, micro_batch_size=2), loader(), loader(37))

    there, here = weighing(lambda count: count), weighing(int)
    assert_close(there.model, here.model)
    assert there.metrics == pytest.approx(here.metrics)


@pytest.mark.parametrize("loss", ["constant", "none", "nan"])
def test_nothing_else_is_asked_of_a_piece_whose_weight_on_the_device_is_zero(on_gpu, loss):
    def masked(model, batch):
        kept = batch[1] == 0
        logits, targets = model(batch[0])[kept], batch[1][kept]
        losses = {"constant": logits.new_zeros(()), "none": None}
        mean = F.cross_entropy(logits, targets)
        mean = mean if len(targets) else losses.get(loss, mean)
        return rt.Output(mean, preds=logits, targets=targets, weight=kept.sum())

    metrics = {"most": lambda output: output.preds.max()}  # It raises if there are none.
    result = on_gpu(metrics=metrics).fit(learner(step=masked, micro_batch_size=2), loader())
    assert_close(result.model, plain_loop(loader(), step=lambda *args: masked(*args).loss))


def test_a_weight_on_the_device_is_refused_if_it_is_negative(on_gpu):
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
    def own(model, batch):
        return step(model, [batch.inputs, batch.targets])

    train, valid = (DataLoader([Pair(*b) for b in loader(n)], None) for n in (128, 96))
    result = on_gpu().fit(learner(step=own), train, valid)
    expected = on_gpu().fit(learner(), loader(), loader(96))
    assert_close(result.model, expected.model)
    assert result.metrics == pytest.approx(expected.metrics)


@pytest.mark.parametrize(
    "form",
    [
        lambda inputs: inputs[:, :1].expand(-1, 16),
        lambda inputs: inputs.flatten().unfold(0, 16, 1)[:16],
        lambda inputs: inputs.t(),
    ],
    ids=["expanded", "overlapping", "transposed"],
)
def test_a_batch_may_have_any_strides(on_gpu, form):
    batches = [[form(inputs), targets] for inputs, targets in loader()]
    result = on_gpu().fit(learner(), DataLoader(batches, None))
    assert_close(result.model, plain_loop(batches))


def test_batches_are_pinned_off_the_training_thread(on_gpu, monkeypatch):
    threads, pin = set(), torch.Tensor.pin_memory

    def watched(tensor, *args):
        threads.add(threading.current_thread())
        return pin(tensor, *args)

    monkeypatch.setattr(torch.Tensor, "pin_memory", watched)
    on_gpu().fit(learner(), loader(pin_memory=True), loader(pin_memory=True))
    assert threads
    assert threading.current_thread() not in threads


class Running(rt.Callback):
    """It keeps one tensor on the device and one on the host."""

    def __init__(self):
        self.state = {"there": None, "here": torch.zeros(2)}

    def on_step_end(self, context):
        bias, there = context.model[0].bias.detach(), self.state["there"]
        self.state["there"] = bias.clone() if there is None else there + bias
        self.state["here"] = self.state["here"] + torch.ones(2)
        assert context.optimizer.param_groups[0]["lr"].is_cuda

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Loose(torch.optim.Optimizer):
    """It has state that belongs to no parameter."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": torch.tensor(0.1, device="cuda")})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        last = group["params"][-1].grad
        self.state["seen"] = self.state.get("seen", torch.ones_like(last)) + last.square()
        for parameter in group["params"]:
            parameter -= parameter.grad * group["lr"] / self.state["seen"].mean()


def test_a_resume_puts_the_users_tensors_back_where_they_were(on_gpu):
    def fit(name, steps):
        running = Running()
        own = on_gpu(name=name, max_steps=steps, callbacks=[running])
        return own.fit(learner(optimizer=lambda model: Loose(model)), loader()), running.state

    whole, state = fit("whole", 8)
    fit("broken", 3)
    resumed, resumed_state = fit("broken", 8)
    helpers.assert_same_bits(resumed.model, whole.model)
    helpers.assert_same_bits(resumed_state, state)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(16, 3 * 64), nn.Linear(64, 4)
        self.places = nn.Parameter(torch.randn(8 if gpus.SIMULATED else 2048, 16))

    def forward(self, inputs):
        parts = self.inner(inputs[:, None] + self.places)[:, None].chunk(3, -1)
        return self.outer(F.scaled_dot_product_attention(*parts).mean((1, 2)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_deterministic_insists_on_the_kernels_that_attention_has_for_it(on_gpu, precision):
    lenient = set()

    def watched(model, batch):
        loss = step(model, batch)
        loss.register_hook(
            lambda _: lenient.add(torch.is_deterministic_algorithms_warn_only_enabled())
        )
        return loss

    own = learner(model=Attention, step=watched, precision=precision, micro_batch_size=4)
    first, second = (on_gpu(deterministic=True).fit(own, loader()) for _ in range(2))
    assert lenient == {False}
    helpers.assert_same_bits(first.model, second.model)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.filterwarnings("ignore:put_ does not have")
def test_deterministic_trains_on_and_says_so_where_a_kernel_has_no_such_twin(on_gpu):
    def putting(model, batch):
        batch[0].new_zeros(4).put_(batch[1][:1], batch[0][0, :1])
        return step(model, batch)

    events = helpers.Events()
    own = learner(step=putting, micro_batch_size=8)
    result = on_gpu(deterministic=True, progress=events).fit(own, loader())
    assert_close(result.model, plain_loop(loader()))
    assert str(events).count("put_ does not have a deterministic implementation, so two") == 1


@gpus.real
@pytest.mark.parametrize("deterministic", [False, True])
def test_cuda_graphs_do_not_overwrite_the_gradients_of_earlier_pieces(on_gpu, deterministic):
    own = learner(compile={"mode": "reduce-overhead"}, micro_batch_size=4)
    result = on_gpu(deterministic=deterministic).fit(own, loader(), loader(32))
    assert_close(result.model, plain_loop(loader()))


class Tabled(nn.Module):
    """Its large buffer stays as it is until the fourth call."""

    def __init__(self):
        super().__init__()
        self.inner = network()
        self.register_buffer("table", torch.ones(1 << 17))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        self.table.data[:16] += 0.1 * (self.calls > 3)
        return self.inner(inputs * self.table[:16].clone())


@pytest.mark.parametrize("dropped", [2, 4, 6])
def test_a_dropped_step_leaves_no_trace_in_a_large_buffer(on_gpu, tmp_path, dropped):
    def failing(model, batch):
        loss = step(model, batch)
        if rt.context().step == dropped and helpers.once(tmp_path / "failed"):
            raise RuntimeError("the first time")
        return loss

    own = learner(model=Tabled, step=failing)
    with pytest.raises(rt.TrainingError, match="the first time"):
        on_gpu(name="r").fit(own, loader())
    assert_close(on_gpu(name="r").fit(own, loader()).model, plain_loop(loader(), model=Tabled))


def test_nor_does_it_if_a_hook_has_changed_that_buffer_just_before(on_gpu):
    def changing(model, batch):
        if rt.context().step != 3:
            return step(model, batch)
        model.table.data.add_(1)
        return step(model, batch) * torch.nan

    double = helpers.At(2, lambda context: context.model.table.mul_(2))
    own = learner(model=Tabled, step=changing)
    result = on_gpu(max_steps=3, callbacks=[double]).fit(own, loader())
    assert result.model.table.unique().tolist() == [2]


@pytest.mark.parametrize("how", ["skipped", "raised"])
def test_a_large_buffer_that_cannot_be_restored_is_never_saved(on_gpu, tmp_path, how):
    def changing(model, batch):
        if rt.context().step != 3:
            return step(model, batch)
        model.table.data.add_(1)
        return step(model, batch) * torch.nan if how == "skipped" else 1 / 0

    double = helpers.At(2, lambda context: context.model.table.data.mul_(2))
    own = on_gpu(name="r", max_steps=3, callbacks=[double])
    with pytest.raises(rt.RaytrainerError, match=r"`\.data`" if how == "skipped" else "by zero"):
        own.fit(learner(model=Tabled, step=changing), loader())
    assert rt.open_run(tmp_path / "runs/r").checkpoints == []


def test_a_layer_can_be_frozen_after_a_large_buffer_has_changed(on_gpu):
    freeze = helpers.At(6, lambda context: context.model.inner[0].requires_grad_(False))
    result = on_gpu(callbacks=[freeze]).fit(learner(model=Tabled), loader())
    helpers.assert_same_bits(
        {"": result.model.table}, {"": plain_loop(loader(), model=Tabled).table}
    )


@pytest.mark.parametrize(
    "change",
    [lambda t: t[:2042].neg_(), lambda t: t[: 1021 * 512].zero_(), lambda t: t.copy_(t.roll(1021))],
    ids=["signs", "zeros", "moved"],
)
def test_a_change_to_a_large_buffer_is_seen_also_if_it_is_regular(change):
    model = nn.Module()
    model.register_buffer("table", torch.ones(1021 * 1024, device="cuda"))
    model.table[-1] = 2
    buffers = StepBufferTracker(model, pytest.fail)
    buffers.sync_constant_buffers(ProcessGroup())
    assert not float(buffers.has_constant_changed())
    change(model.table.data)
    assert float(buffers.has_constant_changed())


def test_a_device_of_which_nothing_is_known_trains(on_gpu, monkeypatch):
    """As `"mps"` would. Here a GPU stands in for it."""
    monkeypatch.setattr(devices, "CudaAccelerator", devices.Accelerator)
    for name in ("stream", "Stream", "empty_cache", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(name))
    devices.accelerator_for.cache_clear()
    try:
        result = on_gpu().fit(learner(micro_batch_size=5), loader(), loader(37))
    finally:
        devices.accelerator_for.cache_clear()
    assert_close(result.model, plain_loop(loader()))
    assert type(devices.accelerator_for(torch.device("mps"))) is devices.Accelerator


def test_fsdp_with_offload_on_one_gpu_is_the_plain_loop(on_gpu):
    def look(context):
        (state, *_) = context.optimizer.state.values()
        assert state["momentum_buffer"].is_cpu

    own = on_gpu(strategy=rt.FSDP(offload=True), epochs=2, callbacks=[helpers.At(1, look)])
    result = own.fit(learner(clip_norm=0.5), loader(50), loader(9))
    assert_close(result.model, plain_loop(loader(50), 2, clip_norm=0.5))


def test_a_step_is_replayed_and_traced_and_a_rate_is_found(on_gpu):
    dropping = learner(model=lambda: network(dropout=0.5), micro_batch_size=5)
    own = on_gpu(epochs=2, profile=range(2, 4))
    result = own.fit(dropping, loader(shuffle=True))
    assert os.listdir(f"{result.path}/profiles") == ["steps-2-3-worker-0.json"]
    replay = own.replay(dropping, loader(shuffle=True), 11)
    assert [replay.loss, replay.run()] == pytest.approx([replay.recorded_loss] * 2, rel=1e-5)
    assert replay.pieces[0].batch[0].is_cuda
    model = network()
    assert own.find_lr(learner(model=model), loader(), low=1e-3, steps=30).suggestion > 1e-2
    assert model[0].weight.is_cpu
    helpers.assert_same_bits(model, network())
