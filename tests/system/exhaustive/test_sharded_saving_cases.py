"""Sharded checkpoints after stops, damage and errors, against an uninterrupted run.

The representative cases are in tests/unit/checkpoint/test_sharded_saving.py.
"""

import block_models
import fault_injection
import helpers
import pytest
from block_models import Block, Net
from cases.sharded_saving import SHARDED, assert_damage_falls_back

import raytrainer as rt


def test_stop_within_an_epoch_resumes_to_the_same_bits(trainer):
    fault_injection.fit(trainer, helpers.stop_at(5), name="r", **SHARDED)
    fault_injection.assert_same_end(
        fault_injection.fit(trainer, name="r", **SHARDED), fault_injection.fit(trainer, **SHARDED)
    )


@pytest.mark.parametrize("name", ["model-00002-*", "model.*.json"])
def test_damaged_file_falls_back_to_the_previous_checkpoint(trainer, name):
    assert_damage_falls_back(trainer, name)


@pytest.mark.parametrize("where", ["forward", "backward", "hook", "validation"])
def test_error_on_one_rank_saves_the_last_step(trainer, tmp_path, where):
    """After an error on rank 1, the resumed run has the bits of an uninterrupted one."""

    def fail(place, step):
        context = rt.context()
        if (place, context.step, context.rank) == (where, step, 1) and helpers.once(
            tmp_path / "failed"
        ):
            raise KeyError("the first time")

    class FailingBlock(Block):
        def forward(self, inputs):
            fail(*(("forward", 4) if self.training else ("validation", 3)))
            if (output := super().forward(inputs)).requires_grad:
                output.register_hook(lambda _: fail("backward", 4))
            return output + 0

    def hook(context):
        fail("hook", 3)
        context.log("gradient", context.model.stem.weight.grad.sum())
        context.model.stem.bias.data.mul_(0.5)

    def fit(name):
        runner = trainer(name=name, epochs=2, callbacks=[helpers.At(3, hook)], **SHARDED)
        return runner.fit(
            block_models.learner(model=lambda: Net(FailingBlock)),
            helpers.loader(),
            helpers.loader(),
        )

    with pytest.raises(rt.TrainingError, match=r"Worker 1 failed.*KeyError.*step 3 stands"):
        fit("r")
    resumed, uninterrupted = fit("r"), fit("other")
    helpers.assert_same_bits(resumed.model, uninterrupted.model)
    assert resumed.history == uninterrupted.history


def test_check_accepts_an_fsdp_trainer(trainer):
    assert trainer(strategy="fsdp").check(block_models.learner(), helpers.loader()).findings == []
