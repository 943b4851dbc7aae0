"""Pruning removes only what it may, and a checkpoint or a result never gives other weights."""

import json
import pickle
import shutil
from pathlib import Path

import helpers
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import raytrainer as rt
from raytrainer.checkpoint import store
from raytrainer.checkpoint.pinned_weights import PinnedWeights
from raytrainer.storage.files import Files

LOSSES = [3.0, 1.0, 4.0, 5.0, 6.0, 7.0]  # The best is that of step 6.


@pytest.fixture
def fit(trainer):
    def fit(epochs, **settings):
        learner = helpers.learner(valid_step=helpers.scripted(LOSSES))
        own = trainer(**{"name": "r", "epochs": epochs, **settings})
        return own.fit(learner, helpers.loader(), helpers.loader())

    return fit


@pytest.fixture
def checkpoints(tmp_path):
    return tmp_path / "runs/r/checkpoints"


def after(epochs, **options):
    return helpers.plain_loop(helpers.loader(), epochs=epochs, **options)


def listing(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def shorten(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("harm", [shorten, Path.unlink, lambda path: path.write_text("")])
def test_weights_outlast_their_manifest(fit, checkpoints, harm):
    fit(4)
    harm(checkpoints / "step-00000006/manifest.json")
    fit(5), fit(6)
    helpers.assert_close(load_file(checkpoints / "step-00000006/model.safetensors"), after(2))


def test_no_other_checkpoint_stands_in_for_a_damaged_one(fit, trainer, checkpoints):
    fit(4)
    shorten(checkpoints / "step-00000006/manifest.json")
    result = fit(5)
    shorten(checkpoints / "step-00000015/manifest.json")
    for ask in (
        lambda: result.best_checkpoint,
        lambda: rt.open_run(result.path).best_checkpoint,
        lambda: rt.load_weights(helpers.linear(), result.path),
        lambda: trainer(name="r").predict(helpers.learner(), helpers.loader()),
    ):
        with pytest.raises(rt.CheckpointError, match=r"manifest\.json is damaged"):
            ask()


def test_a_manifest_that_was_misread_once_still_counts(fit, monkeypatch):
    fit(4)
    with monkeypatch.context() as patch:
        read = Files.read_json
        patch.setattr(Files, "read_json", lambda f, n: {} if f.name[-3:] == "006" else read(f, n))
        fit(5)
    helpers.assert_close(rt.load_weights(helpers.linear(), fit(6).best_checkpoint), after(2))


def test_a_checkpoint_that_a_resume_skips_keeps_its_sound_files(fit, checkpoints):
    fit(4)
    shorten(checkpoints / "step-00000012/state.safetensors")
    fit(5)
    result = fit(6)
    helpers.assert_close(result.model, after(6))
    helpers.assert_close(load_file(checkpoints / "step-00000012/model.safetensors"), after(4))
    assert [each.step for each in rt.open_run(result.path).checkpoints] == [6, 15, 18]


def test_the_users_own_files_stay(fit, checkpoints, tmp_path):
    first = Path(fit(1).checkpoint_path)
    shutil.copytree(first, checkpoints / "step-3")
    (checkpoints / "step-00000004").mkdir()
    shutil.copy(first / "model.safetensors", checkpoints / "step-00000004")
    (first / "onnx").mkdir()
    (first / "data").symlink_to(tmp_path)
    own = {"tokenizer.json", "config.json", "onnx/model.safetensors", ".notes"}
    for name in own:
        (first / name).write_text("mine")
    fit(5), fit(6)
    assert listing(first) == own | {"onnx", "data"}
    for name in ("step-3", "step-00000004"):
        helpers.assert_close(load_file(checkpoints / name / "model.safetensors"), after(1))


def test_an_unfinished_save_goes_once_its_step_is_redone(fit, checkpoints):
    unfinished = Path(fit(5).checkpoint_path)
    shutil.rmtree(checkpoints / "step-00000012")
    (unfinished / "manifest.json").rename(unfinished / ".manifest.json.0123abcd.tmp")
    fit(3)
    helpers.assert_close(load_file(unfinished / "model.safetensors"), after(5))
    fit(6)
    assert not unfinished.exists()


def test_a_removal_that_was_interrupted_is_finished(fit, checkpoints):
    fit(4)
    for name in ("manifest.json", "state.json"):
        (checkpoints / "step-00000009" / name).unlink()
    fit(5)
    assert sorted(path.name[-2:] for path in checkpoints.iterdir()) == ["06", "12", "15"]


def test_a_sharded_result_keeps_its_model_through_later_fits(fit):
    first = fit(1, workers=2, strategy="fsdp")
    later = fit(4, workers=2, strategy="fsdp")
    assert not Path(first.checkpoint_path).exists()
    fit(4, if_exists="restart", seed=1)
    helpers.assert_close(first.model, after(1))
    helpers.assert_close(later.model, after(4))


def test_large_weights_are_held_open_and_not_read(fit):
    pinned = PinnedWeights(rt.open_run(fit(1).path).checkpoint(), max_bytes=0)
    copy = pickle.loads(pickle.dumps(pinned))
    fit(4)
    helpers.assert_close({k: v.read() for k, v in pinned.contents().weights.items()}, after(1))
    with pytest.raises(rt.CheckpointError, match="may have pruned it"):
        copy.contents()


def test_checkpoints_follow_a_run_that_a_restart_moves_aside(fit, trainer, tmp_path):
    first = fit(2)
    held = [first.best_checkpoint, rt.open_run(first.path).checkpoint()]
    fit(2, if_exists="restart", seed=1)
    for each in (*held, first.checkpoint, first.checkpoint.path, first.checkpoint_path):
        helpers.assert_close(rt.load_weights(helpers.linear(), each), after(2))
    preds = trainer().predict(helpers.learner(), helpers.loader(), checkpoint=held[0])
    torch.testing.assert_close(preds, after(2)(helpers.regression().tensors[0]))
    shutil.rmtree(next(tmp_path.glob("runs/r.*")))
    for ask in (lambda: first.checkpoint_path, lambda: rt.load_weights(helpers.linear(), held[0])):
        with pytest.raises(rt.CheckpointError, match="another run's checkpoint"):
            ask()


def test_the_best_checkpoint_may_lie_within_an_epoch(trainer):
    def valid_step(model, batch):
        rt.context().log("score", rt.context().step == 6)
        return torch.tensor(abs(rt.context().step - 4.0))

    saving = rt.Checkpoints(every=rt.Every(steps=2), keep=[list])
    every = {"validate_every": rt.Every(steps=2), "checkpoints": saving}
    data = helpers.loader(16, 2)
    result = trainer(name="r", **every).fit(helpers.learner(valid_step=valid_step), data, data)
    assert rt.open_run(result.path).best_checkpoint.step == 4
    by_score = {"monitor": "valid/score", "mode": "max"}
    for checkpoint, steps, settings in [("best", 4, {}), ("last", 8, {}), ("best", 6, by_score)]:
        own, model = trainer(name="r", **settings), helpers.plain_loop(list(data)[:steps])
        expected = helpers.mse(model, data.dataset.tensors)
        preds = own.predict(helpers.learner(), data, checkpoint=checkpoint)
        torch.testing.assert_close(preds, expected.preds)
        scores = own.evaluate(helpers.learner(), {"test": data}, checkpoint=checkpoint)
        assert scores["test/loss"] == pytest.approx(expected.loss.item())


def test_a_runs_best_is_by_its_own_monitor(fit):
    assert rt.open_run(fit(4, mode="max").path).best_checkpoint.epoch == 4


def test_untrained_weights_do_not_pass_for_a_runs(trainer):
    trainer(name="right").fit(helpers.learner(), helpers.loader())
    unsaved = trainer(checkpoints=None)
    unsaved.fit(helpers.learner(), helpers.loader())
    for own, checkpoint, cause in [
        *((trainer(name=n), None, "did you mean 'right'") for n in ("rihgt", "Right", "rigt")),
        (trainer(name="rihgt"), "last", "There is no run"),
        (unsaved, None, "has no checkpoint"),
        (trainer(), "best", "needs the name of a run"),
        (trainer(name="right"), "best", "Fit with validation data"),
    ]:
        with pytest.raises(rt.ConfigError, match=cause):
            own.evaluate(helpers.learner(), {"test": helpers.loader()}, checkpoint=checkpoint)
    baseline = trainer(name="right-2"), helpers.linear  # It is scored before its first fit.
    for own, model in [(trainer(), helpers.linear), (trainer(name="new"), after(0)), baseline]:
        preds = own.predict(helpers.learner(model=model), helpers.loader())
        torch.testing.assert_close(preds, after(0)(helpers.regression().tensors[0]))


def adapted(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2)).to(dtype)


def fit_adapter(trainer, model=adapted, **settings):
    own = trainer(checkpoints=rt.Checkpoints(weights="trainable"), **settings)
    return own.fit(helpers.learner(model=model), helpers.loader())


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_trained_weights_go_onto_no_other_base(trainer, workers, strategy):
    path = fit_adapter(trainer, workers=workers, strategy=strategy).path
    own, other = (
        trainer(workers=workers, strategy=strategy),
        helpers.learner(model=lambda: adapted(1)),
    )
    for call in (
        lambda: own.evaluate(other, {"test": helpers.loader()}, checkpoint=path),
        lambda: own.predict(other, helpers.loader(), checkpoint=path),
        lambda: own.fit(other, helpers.loader(), resume_from=path),
    ):
        with pytest.raises(rt.ConfigError, match="same base weights"):
            call()
    with pytest.raises(rt.ConfigError, match=r"it has no 0\.weight"):
        trainer().predict(helpers.learner(model=adapted, init=path), helpers.loader())
    converted = rt.load_weights(adapted(0, torch.bfloat16), path)
    helpers.assert_close(converted, after(1, model=adapted).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_base_in_another_dtype_is_compared_too(trainer, dtype):
    path, other = fit_adapter(trainer).path, adapted(1, dtype)
    helpers.assert_close(
        rt.load_weights(adapted(0, dtype), path), after(1, model=adapted).to(dtype)
    )
    with pytest.raises(rt.ConfigError, match="same base weights"):
        rt.load_weights(other, path)
    helpers.assert_same_bits(other, adapted(1, dtype))


def test_a_checkpoint_with_one_checksum_for_each_weight(trainer):
    path = Path(fit_adapter(trainer).checkpoint_path)
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["sha256"]
    manifest["left_out_sums"] = {k: v[:2] for k, v in manifest["left_out_sums"].items()}
    (path / "manifest.json").write_text(
        json.dumps(manifest | {"sha256": store._hash_manifest(manifest)})
    )
    helpers.assert_close(rt.load_weights(adapted(), path), after(1, model=adapted))
    with pytest.raises(rt.ConfigError, match="convert it after loading"):
        rt.load_weights(adapted(0, torch.bfloat16), path)


def test_a_model_that_lacks_part_of_the_base_is_refused(trainer):
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 2))
    with pytest.raises(rt.ConfigError, match=r"the model lacks 0\.weight"):
        rt.load_weights(model, fit_adapter(trainer).path)


def test_the_bases_buffers_come_from_the_checkpoint(trainer):
    def model(mean=0.0):
        built = adapted().insert(1, nn.BatchNorm1d(4, affine=False).eval())
        built[1].running_mean.fill_(mean)
        return built

    result = fit_adapter(trainer, model)
    helpers.assert_same_bits(rt.load_weights(model(5.0), result.path), result.model)


def test_a_result_whose_base_is_built_anew_otherwise_is_refused(trainer, tmp_path):
    (seed := tmp_path / "seed").write_text("0")
    result = fit_adapter(
        trainer, lambda: adapted(int(seed.read_text())), workers=2, strategy="fsdp"
    )
    seed.write_text("1")
    with pytest.raises(rt.ConfigError, match="same base weights"):
        _ = result.model
    seed.write_text("0")
    helpers.assert_close(result.model, after(1, model=adapted))
