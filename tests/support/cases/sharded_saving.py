"""Checks that a run under FSDP resumes after damage and errors."""

from pathlib import Path

import block_models
import helpers
import pytest
from block_models import Block, Net

import raytrainer as rt

SHARDED = {"workers": 3, "strategy": "fsdp"}


def assert_damage_falls_back(trainer, name):
    """Damage the file that matches `name`, and assert a resume from the checkpoint before."""
    first = trainer(name="r", epochs=2, **SHARDED).fit(
        block_models.learner(), data := helpers.loader()
    )
    (path,) = Path(first.checkpoint_path).glob(name)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    events = helpers.Events()
    result = trainer(name="r", epochs=3, progress=events, **SHARDED).fit(
        block_models.learner(), data
    )
    assert events.of(rt.RunStarted)[0].step == 3
    helpers.assert_close(result.model, block_models.plain_loop(data, epochs=3), 2e-5)


def assert_error_saves_last_step(trainer, tmp_path, where):
    """Raise on rank 1 at `where`, and assert that the resumed run has the uninterrupted bits."""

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
