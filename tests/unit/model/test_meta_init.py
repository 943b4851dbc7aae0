"""`init` fills a model that was built without memory."""

import json

import block_models
import helpers
import pytest
import torch
from block_models import Net
from safetensors.torch import save_file
from torch import nn

import raytrainer as rt

EVERYWHERE = pytest.mark.parametrize(
    ("workers", "strategy"), [(0, "ddp"), (2, "zero1"), (3, "fsdp")]
)


def pretrained():
    torch.manual_seed(7)
    return Net()


def weightless():
    model = Net()
    assert all(parameter.is_meta for parameter in model.parameters())
    return model


@pytest.fixture
def file(tmp_path):
    save_file(pretrained().state_dict(), tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


@EVERYWHERE
def test_files_fill_it_and_are_not_needed_for_a_resume(trainer, file, workers, strategy):
    learner, data = block_models.learner(model=weightless, init=file), helpers.loader()
    own = {"name": "r", "workers": workers, "strategy": strategy}
    preds = trainer(**own).predict(learner, data)
    torch.testing.assert_close(preds, pretrained()(data.dataset.tensors[0]))
    trainer(epochs=1, **own).fit(learner, data)
    file.unlink()
    result = trainer(epochs=2, **own).fit(learner, data)
    helpers.assert_close(
        result.model, block_models.plain_loop(data, model=pretrained, epochs=2), 2e-5
    )
    assert result.model.shift.tolist() == [0, 1]


def draw(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=parameter.numel() ** -0.5)
    model.stem.weight[4] = 0


@EVERYWHERE
def test_a_function_fills_it_as_it_would_a_whole_model(trainer, workers, strategy):
    def drawn():
        model = Net()
        torch.manual_seed(0)
        with torch.no_grad():
            draw(model)
        return model

    learner, data = block_models.learner(model=weightless, init=draw), helpers.loader()
    result = trainer(workers=workers, strategy=strategy).fit(learner, data)
    helpers.assert_close(result.model, block_models.plain_loop(data, model=drawn), 2e-5)


def test_frozen_weights_stay_out_of_checkpoints_and_come_from_init_again(trainer, file):
    def adapted(model):
        model.blocks.requires_grad_(False)
        return model

    learner, data = block_models.learner(model=lambda: adapted(Net()), init=file), helpers.loader()
    own = {"name": "r", "checkpoints": rt.Checkpoints(weights="trainable")}
    for epochs, (workers, strategy) in enumerate([(3, "fsdp"), (0, "ddp"), (2, "fsdp")], 1):
        result = trainer(epochs=epochs, workers=workers, strategy=strategy, **own).fit(
            learner, data
        )
        assert not any(
            "blocks" in name for name in block_models.stored_weights(result.checkpoint_path)
        )
    expected = block_models.plain_loop(data, model=lambda: adapted(pretrained()), epochs=3)
    helpers.assert_close(result.model, expected, 2e-5)
    save_file(Net().state_dict(), file)
    with pytest.raises(rt.ConfigError, match="not the one that they were trained with"):
        trainer(epochs=4, workers=2, strategy="fsdp", **own).fit(learner, data)


def test_a_checkpoint_a_run_and_a_folder_of_links_serve_too(trainer, tmp_path):
    first = trainer(workers=2, strategy="fsdp").fit(
        block_models.learner(), data := helpers.loader()
    )
    (cache := tmp_path / "cache").mkdir()
    for path in tmp_path.glob("runs/*/checkpoints/*/model*"):
        (cache / path.name).symlink_to(path)
    expected = first.model(data.dataset.tensors[0])
    for init in (first.checkpoint, first.checkpoint_path, first.path, cache):
        torch.testing.assert_close(
            trainer().predict(block_models.learner(init=init), data), expected
        )


def pickled(file):
    torch.save(pretrained().state_dict(), file)
    return file


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-9])
    return file


def changed(**changes):
    def change(file):
        weights = pretrained().state_dict() | changes
        save_file({name: value for name, value in weights.items() if value is not None}, file)
        return file

    return change


def with_index(file):
    index = {"weight_map": {"gain": "../weights.safetensors"}}
    file.with_name("model.safetensors.index.json").write_text(json.dumps(index))
    return file.parent


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.with_name("nothing"), "no such file"),
        (lambda file: file.rename(file.with_suffix(".bin")).parent, r"holds no \.safetensors"),
        (pickled, "no safetensors header"),
        (cut_short, "is damaged: it does not hold all of"),
        (changed(gain=None), "it has no gain"),
        (changed(gain=torch.ones(2)), r"gain has shape \(\) here and \(2,\) there"),
        (with_index, "which its index names"),
        (lambda _: lambda model: model.stem.reset_parameters(), "init has not filled gain"),
    ],
)
def test_bad_input_is_named(trainer, file, spoil, message):
    with pytest.raises(rt.RaytrainerError, match=message):
        trainer().fit(block_models.learner(init=spoil(file)), helpers.loader())
