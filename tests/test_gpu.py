"""The engine on one GPU. These need neither Ray nor MLflow, and skip without a GPU."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = "cuda"
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def loader(samples=128, **options):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(samples, 16, generator=generator)
    return DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), 16, **options)


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 4))


def step(model, batch):
    assert all(tensor.device.type == DEVICE for tensor in batch)
    return F.cross_entropy(model(batch[0]), batch[1])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def learner(**settings):
    return rt.Learner(**{"model": network, "step": step, "optimizer": sgd, **settings})


@pytest.fixture
def on_gpu(tmp_path):
    quiet = {"storage_path": tmp_path, "loggers": [], "progress": "none"}
    return lambda **settings: rt.Trainer(workers=0, device=DEVICE, **quiet, **settings)


def plain_loop(data, epochs, precision="fp32", clip_norm=None):
    model = network().to(DEVICE)
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024, enabled=precision == "fp16")
    for batch in [*data] * epochs:
        with torch.autocast(DEVICE, HALF.get(precision), enabled=precision in HALF):
            loss = step(model, [tensor.to(DEVICE) for tensor in batch])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.cpu()


@pytest.mark.parametrize(
    "settings", [{}, {"micro_batch_size": 5}, {"clip_norm": 0.1}], ids=["whole", "pieces", "clip"]
)
def test_weights_and_validation_match_a_plain_loop(on_gpu, settings):
    train, valid = loader(100), loader(37)
    result = on_gpu(epochs=2).fit(learner(**settings), train, valid)
    expected = plain_loop(train, 2, clip_norm=settings.get("clip_norm"))
    torch.testing.assert_close(result.model.state_dict(), expected.state_dict())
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
    torch.testing.assert_close(result.model.state_dict(), expected.state_dict())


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
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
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


@pytest.mark.parametrize(
    "settings",
    [{}, {"precision": "fp16", "clip_norm": 1.0}, {"micro_batch_size": 4, "ema": 0.9}],
    ids=["plain", "fp16", "pieces"],
)
def test_the_host_waits_for_the_device_once_a_step(on_gpu, settings):
    def logging(model, batch):
        loss = step(model, batch)
        rt.context().log("double", 2 * loss)
        return loss

    class Watching(rt.Callback):
        def on_step_end(self, context):
            torch.cuda.set_sync_debug_mode("warn" if 10 <= context.step < 30 else "default")

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            on_gpu(callbacks=[Watching()]).fit(learner(step=logging, **settings), loader(16 * 32))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in seen if "called a synchronizing" in str(each.message)]
    assert 0 < len(waits) <= 20, {(each.filename, each.lineno) for each in waits}
