"""Tests `Learner.init`, which fills a model built on the meta device, against the plain loop."""

import json

import block_models
import helpers
import pytest
import torch
from block_models import Net
from cases.meta_init import assert_resume_needs_no_init_file, meta_model, pretrained
from safetensors.torch import save_file
from torch import nn

import raytrainer as rt


@pytest.fixture
def file(tmp_path):
    """Return a safetensors file with the pretrained weights."""
    save_file(pretrained().state_dict(), tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (2, "zero1")])
def test_init_loads_a_file_that_a_resume_does_not_need(trainer, file, workers, strategy):
    assert_resume_needs_no_init_file(trainer, file, workers, strategy)


def random_init(model):
    """Initialize a model in place with random weights."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=parameter.numel() ** -0.5)
    model.stem.weight[4] = 0


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (2, "zero1"), (3, "fsdp")])
def test_init_function_fills_the_model_as_if_unsharded(trainer, workers, strategy):
    def initialized_model():
        model = Net()
        torch.manual_seed(0)
        with torch.no_grad():
            random_init(model)
        return model

    learner, data = block_models.learner(model=meta_model, init=random_init), helpers.loader()
    result = trainer(workers=workers, strategy=strategy).fit(learner, data)
    helpers.assert_close(result.model, block_models.plain_loop(data, model=initialized_model), 2e-5)


def test_init_accepts_a_checkpoint_a_run_and_a_folder_of_symlinks(trainer, tmp_path):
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


def truncated(file):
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
    ("make_init", "message"),
    [
        (lambda file: file.with_name("nothing"), "no such file"),
        (lambda file: file.rename(file.with_suffix(".bin")).parent, r"holds no \.safetensors"),
        (pickled, "no safetensors header"),
        (truncated, "is damaged: it does not hold all of"),
        (changed(gain=None), "it has no gain"),
        (changed(gain=torch.ones(2)), r"gain has shape \(\) here and \(2,\) there"),
        (with_index, "which its index names"),
        (lambda _: lambda model: model.stem.reset_parameters(), "init has not filled gain"),
    ],
)
def test_bad_init_is_refused_with_its_cause(trainer, file, make_init, message):
    with pytest.raises(rt.RaytrainerError, match=message):
        trainer().fit(block_models.learner(init=make_init(file)), helpers.loader())
