"""Tests resuming a sharded model that `Learner.init` has filled from a file.

The representative cases are in tests/unit/model/test_meta_init.py.
"""

import block_models
import helpers
import pytest
from block_models import Net
from cases.meta_init import assert_resume_needs_no_init_file, pretrained
from safetensors.torch import save_file

import raytrainer as rt


@pytest.fixture
def file(tmp_path):
    """Return a safetensors file with the pretrained weights."""
    save_file(pretrained().state_dict(), tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


@pytest.mark.parametrize(("workers", "strategy"), [(3, "fsdp")])
def test_init_loads_a_file_that_a_resume_does_not_need(trainer, file, workers, strategy):
    assert_resume_needs_no_init_file(trainer, file, workers, strategy)


def test_frozen_weights_stay_out_of_checkpoints_and_come_from_init_again(trainer, file):
    def adapted(model):
        model.blocks.requires_grad_(False)
        return model

    learner, data = block_models.learner(model=lambda: adapted(Net()), init=file), helpers.loader()
    settings = {"name": "r", "checkpoints": rt.Checkpoints(weights="trainable")}
    for epochs, (workers, strategy) in enumerate([(3, "fsdp"), (0, "ddp"), (2, "fsdp")], 1):
        result = trainer(epochs=epochs, workers=workers, strategy=strategy, **settings).fit(
            learner, data
        )
        assert not any(
            "blocks" in name for name in block_models.stored_weights(result.checkpoint_path)
        )
    expected = block_models.plain_loop(data, model=lambda: adapted(pretrained()), epochs=3)
    helpers.assert_close(result.model, expected, 2e-5)
    save_file(Net().state_dict(), file)
    with pytest.raises(rt.ConfigError, match="not the one that they were trained with"):
        trainer(epochs=4, workers=2, strategy="fsdp", **settings).fit(learner, data)
