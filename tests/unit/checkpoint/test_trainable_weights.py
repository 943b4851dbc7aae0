"""Checkpoints of only the trainable weights load onto the base that they were trained on.

The oracle is the plain loop.
"""

import json
from pathlib import Path

import helpers
import pytest
import torch
from torch import nn

import raytrainer as rt
from raytrainer.checkpoint import store


def adapted(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2)).to(dtype)


def fit_adapter(trainer, model=adapted, **settings):
    runner = trainer(checkpoints=rt.Checkpoints(weights="trainable"), **settings)
    return runner.fit(helpers.learner(model=model), helpers.loader())


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_trainable_weights_refuse_another_base(trainer, workers, strategy):
    path = fit_adapter(trainer, workers=workers, strategy=strategy).path
    runner = trainer(workers=workers, strategy=strategy)
    other = helpers.learner(model=lambda: adapted(1))
    for call in (
        lambda: runner.evaluate(other, {"test": helpers.loader()}, checkpoint=path),
        lambda: runner.predict(other, helpers.loader(), checkpoint=path),
        lambda: runner.fit(other, helpers.loader(), resume_from=path),
    ):
        with pytest.raises(rt.ConfigError, match="same base weights"):
            call()
    with pytest.raises(rt.ConfigError, match=r"it has no 0\.weight"):
        trainer().predict(helpers.learner(model=adapted, init=path), helpers.loader())
    converted = rt.load_weights(adapted(0, torch.bfloat16), path)
    helpers.assert_close(converted, helpers.plain_loop(helpers.loader(), model=adapted).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_base_in_another_dtype_is_compared_too(trainer, dtype):
    path, other = fit_adapter(trainer).path, adapted(1, dtype)
    helpers.assert_close(
        rt.load_weights(adapted(0, dtype), path),
        helpers.plain_loop(helpers.loader(), model=adapted).to(dtype),
    )
    with pytest.raises(rt.ConfigError, match="same base weights"):
        rt.load_weights(other, path)
    helpers.assert_same_bits(other, adapted(1, dtype))


def test_manifest_with_one_checksum_for_each_weight_still_loads(trainer):
    path = Path(fit_adapter(trainer).checkpoint_path)
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["sha256"]
    manifest["left_out_sums"] = {k: v[:2] for k, v in manifest["left_out_sums"].items()}
    (path / "manifest.json").write_text(
        json.dumps(manifest | {"sha256": store._hash_manifest(manifest)})
    )
    helpers.assert_close(
        rt.load_weights(adapted(), path), helpers.plain_loop(helpers.loader(), model=adapted)
    )
    with pytest.raises(rt.ConfigError, match="convert it after loading"):
        rt.load_weights(adapted(0, torch.bfloat16), path)


def test_model_that_lacks_part_of_the_base_is_refused(trainer):
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 2))
    with pytest.raises(rt.ConfigError, match=r"the model lacks 0\.weight"):
        rt.load_weights(model, fit_adapter(trainer).path)


def test_buffers_of_the_base_come_from_the_checkpoint(trainer):
    def model(mean=0.0):
        built = adapted().insert(1, nn.BatchNorm1d(4, affine=False).eval())
        built[1].running_mean.fill_(mean)
        return built

    result = fit_adapter(trainer, model)
    helpers.assert_same_bits(rt.load_weights(model(5.0), result.path), result.model)


def test_result_whose_base_is_rebuilt_differently_is_refused(trainer, tmp_path):
    (seed := tmp_path / "seed").write_text("0")
    result = fit_adapter(
        trainer, lambda: adapted(int(seed.read_text())), workers=2, strategy="fsdp"
    )
    seed.write_text("1")
    with pytest.raises(rt.ConfigError, match="same base weights"):
        _ = result.model
    seed.write_text("0")
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), model=adapted))
