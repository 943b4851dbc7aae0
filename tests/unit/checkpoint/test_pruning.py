"""Pruning removes only what it may, and a checkpoint or a result never gives other weights.

The oracle is the plain loop's weights after the same number of epochs.
"""

import pickle
import shutil
from pathlib import Path

import helpers
import pytest
import torch
from safetensors.torch import load_file

import raytrainer as rt
from raytrainer.checkpoint.retained_weights import RetainedWeights
from raytrainer.storage.files import Files

LOSSES = [3.0, 1.0, 4.0, 5.0, 6.0, 7.0]  # The best is that of step 6.


@pytest.fixture
def fit(trainer):
    def fit(epochs, **settings):
        learner = helpers.learner(valid_step=helpers.scripted(LOSSES))
        runner = trainer(**{"name": "r", "epochs": epochs, **settings})
        return runner.fit(learner, helpers.loader(), helpers.loader())

    return fit


@pytest.fixture
def checkpoints(tmp_path):
    return tmp_path / "runs/r/checkpoints"


def weights_after(epochs):
    return helpers.plain_loop(helpers.loader(), epochs=epochs)


def listing(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def shorten(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("damage", [shorten, Path.unlink, lambda path: path.write_text("")])
def test_weights_with_a_damaged_manifest_are_not_pruned(fit, checkpoints, damage):
    fit(4)
    damage(checkpoints / "step-00000006/manifest.json")
    fit(5), fit(6)
    helpers.assert_close(
        load_file(checkpoints / "step-00000006/model.safetensors"), weights_after(2)
    )


def test_no_other_checkpoint_stands_in_for_a_damaged_one(fit, trainer, checkpoints):
    fit(4)
    shorten(checkpoints / "step-00000006/manifest.json")
    result = fit(5)
    shorten(checkpoints / "step-00000015/manifest.json")
    for access in (
        lambda: result.best_checkpoint,
        lambda: rt.open_run(result.path).best_checkpoint,
        lambda: rt.load_weights(helpers.linear(), result.path),
        lambda: trainer(name="r").predict(helpers.learner(), helpers.loader()),
    ):
        with pytest.raises(rt.CheckpointError, match=r"manifest\.json is damaged"):
            access()


def test_manifest_that_was_misread_once_still_counts(fit, monkeypatch):
    fit(4)
    with monkeypatch.context() as patch:
        read = Files.read_json
        patch.setattr(Files, "read_json", lambda f, n: {} if f.name[-3:] == "006" else read(f, n))
        fit(5)
    helpers.assert_close(
        rt.load_weights(helpers.linear(), fit(6).best_checkpoint), weights_after(2)
    )


def test_checkpoint_skipped_by_a_resume_keeps_its_intact_files(fit, checkpoints):
    fit(4)
    shorten(checkpoints / "step-00000012/state.safetensors")
    fit(5)
    result = fit(6)
    helpers.assert_close(result.model, weights_after(6))
    helpers.assert_close(
        load_file(checkpoints / "step-00000012/model.safetensors"), weights_after(4)
    )
    assert [checkpoint.step for checkpoint in rt.open_run(result.path).checkpoints] == [6, 15, 18]


def test_user_files_in_checkpoint_folders_are_kept(fit, checkpoints, tmp_path):
    first = Path(fit(1).checkpoint_path)
    shutil.copytree(first, checkpoints / "step-3")
    (checkpoints / "step-00000004").mkdir()
    shutil.copy(first / "model.safetensors", checkpoints / "step-00000004")
    (first / "onnx").mkdir()
    (first / "data").symlink_to(tmp_path)
    user_files = {"tokenizer.json", "config.json", "onnx/model.safetensors", ".notes"}
    for name in user_files:
        (first / name).write_text("mine")
    fit(5), fit(6)
    assert listing(first) == user_files | {"onnx", "data"}
    for name in ("step-3", "step-00000004"):
        helpers.assert_close(load_file(checkpoints / name / "model.safetensors"), weights_after(1))


def test_unfinished_save_is_removed_once_its_step_is_redone(fit, checkpoints):
    unfinished = Path(fit(5).checkpoint_path)
    shutil.rmtree(checkpoints / "step-00000012")
    (unfinished / "manifest.json").rename(unfinished / ".manifest.json.0123abcd.tmp")
    fit(3)
    helpers.assert_close(load_file(unfinished / "model.safetensors"), weights_after(5))
    fit(6)
    assert not unfinished.exists()


def test_interrupted_removal_is_finished(fit, checkpoints):
    fit(4)
    for name in ("manifest.json", "state.json"):
        (checkpoints / "step-00000009" / name).unlink()
    fit(5)
    assert sorted(path.name[-2:] for path in checkpoints.iterdir()) == ["06", "12", "15"]


def test_sharded_result_keeps_its_model_through_later_fits(fit):
    first = fit(1, workers=2, strategy="fsdp")
    later = fit(4, workers=2, strategy="fsdp")
    assert not Path(first.checkpoint_path).exists()
    fit(4, if_exists="restart", seed=1)
    helpers.assert_close(first.model, weights_after(1))
    helpers.assert_close(later.model, weights_after(4))


def test_large_weights_are_held_open_instead_of_read(fit):
    pinned = RetainedWeights(rt.open_run(fit(1).path).checkpoint(), max_bytes=0)
    copy = pickle.loads(pickle.dumps(pinned))
    fit(4)
    helpers.assert_close(
        {k: v.read() for k, v in pinned.contents().weights.items()}, weights_after(1)
    )
    with pytest.raises(rt.CheckpointError, match="may have pruned it"):
        copy.contents()


def test_checkpoints_follow_a_run_that_a_restart_moves_aside(fit, trainer, tmp_path):
    first = fit(2)
    opened = [first.best_checkpoint, rt.open_run(first.path).checkpoint()]
    fit(2, if_exists="restart", seed=1)
    for checkpoint in (*opened, first.checkpoint, first.checkpoint.path, first.checkpoint_path):
        helpers.assert_close(rt.load_weights(helpers.linear(), checkpoint), weights_after(2))
    preds = trainer().predict(helpers.learner(), helpers.loader(), checkpoint=opened[0])
    torch.testing.assert_close(preds, weights_after(2)(helpers.regression().tensors[0]))
    shutil.rmtree(next(tmp_path.glob("runs/r.*")))
    for access in (
        lambda: first.checkpoint_path,
        lambda: rt.load_weights(helpers.linear(), opened[0]),
    ):
        with pytest.raises(rt.CheckpointError, match="another run's checkpoint"):
            access()


def test_best_checkpoint_may_lie_within_an_epoch(trainer):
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
        runner, model = trainer(name="r", **settings), helpers.plain_loop(list(data)[:steps])
        expected = helpers.mse(model, data.dataset.tensors)
        preds = runner.predict(helpers.learner(), data, checkpoint=checkpoint)
        torch.testing.assert_close(preds, expected.preds)
        scores = runner.evaluate(helpers.learner(), {"test": data}, checkpoint=checkpoint)
        assert scores["test/loss"] == pytest.approx(expected.loss.item())


def test_best_checkpoint_follows_the_monitor_of_the_run(fit):
    assert rt.open_run(fit(4, mode="max").path).best_checkpoint.epoch == 4


def test_missing_checkpoint_never_falls_back_to_untrained_weights(trainer):
    trainer(name="right").fit(helpers.learner(), helpers.loader())
    unsaved = trainer(checkpoints=None)
    unsaved.fit(helpers.learner(), helpers.loader())
    for runner, checkpoint, cause in [
        *((trainer(name=n), None, "did you mean 'right'") for n in ("rihgt", "Right", "rigt")),
        (trainer(name="rihgt"), "last", "There is no run"),
        (unsaved, None, "has no checkpoint"),
        (trainer(), "best", "needs the name of a run"),
        (trainer(name="right"), "best", "Fit with validation data"),
    ]:
        with pytest.raises(rt.ConfigError, match=cause):
            runner.evaluate(helpers.learner(), {"test": helpers.loader()}, checkpoint=checkpoint)
    baseline = trainer(name="right-2"), helpers.linear  # It is scored before its first fit.
    for runner, model in [
        (trainer(), helpers.linear),
        (trainer(name="new"), weights_after(0)),
        baseline,
    ]:
        preds = runner.predict(helpers.learner(model=model), helpers.loader())
        torch.testing.assert_close(preds, weights_after(0)(helpers.regression().tensors[0]))
