"""All ranks write a checkpoint, and any worker count and strategy resumes from it.

The oracle is the plain loop, or an uninterrupted run.
"""

import os
from pathlib import Path

import block_models
import helpers
import pytest
import torch
from cases.sharded_saving import SHARDED, assert_damage_falls_back

import raytrainer as rt


def test_run_resumes_on_other_worker_counts_and_strategies(trainer):
    learner, data = block_models.learner(ema=0.5), helpers.loader()
    setups = [
        (3, "fsdp"),
        (2, "zero1"),
        (2, "fsdp"),
        (2, "ddp"),
        (4, rt.FSDP(replicas=2)),
        (0, "ddp"),
    ]
    for steps, (workers, strategy) in enumerate(setups, 1):
        runner = trainer(name="r", max_steps=2 * steps, workers=workers, strategy=strategy)
        result = runner.fit(learner, data)
    helpers.assert_close(result.model, trainer(max_steps=12).fit(learner, data).model, 2e-5)


def test_each_rank_writes_unsharded_tensors_in_hugging_face_layout(trainer):
    result = trainer(**SHARDED).fit(block_models.learner(), helpers.loader())
    parts = [f"{kind}-0000{n}-of-00003.safetensors" for kind in ("model", "state") for n in "123"]
    others = ["manifest.json", "model.safetensors.index.json", "state.json"]
    assert sorted(os.listdir(result.checkpoint_path)) == sorted(parts + others)
    helpers.assert_close(
        block_models.stored_weights(result.checkpoint_path),
        block_models.plain_loop(helpers.loader()),
        2e-5,
    )


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "main"])
def test_replicated_weights_stay_in_one_file(trainer, strategy):
    result = trainer(workers=2, strategy=strategy).fit(block_models.learner(), helpers.loader())
    assert [path.name for path in Path(result.checkpoint_path).glob("model*")] == [
        "model.safetensors"
    ]


def test_damaged_state_of_the_last_rank_falls_back_to_the_previous_checkpoint(trainer):
    assert_damage_falls_back(trainer, "state-00002-*", workers=2)


def test_custom_load_hook_gets_unmodified_tensors(trainer):
    class Swapping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (torch.nn.Parameter(torch.full((2,), n)) for n in (1.0, 2.0))

        def _load_from_state_dict(self, state, *rest):
            state["a"], state["b"] = state["b"], state["a"]
            super()._load_from_state_dict(state, *rest)

    learner = helpers.learner(model=Swapping, step=lambda model, batch: 0 * model.a.sum())
    model, path = Swapping(), trainer().fit(learner, helpers.loader()).path
    with torch.device("meta"):  # As a script may have set it to its GPU.
        rt.load_weights(model, path)
    assert (model.a.tolist(), model.b.tolist()) == ([2, 2], [1, 1])


def test_state_that_cannot_be_serialized_disables_replicas(trainer):
    class Typed(torch.nn.Linear):
        def get_extra_state(self):
            return torch.float32

        def set_extra_state(self, state):
            pass

    often, events = rt.Recovery(spare_every=rt.Every(steps=1)), helpers.Events()
    runner = trainer(workers=2, strategy="zero1", checkpoints=None, recovery=often, progress=events)
    assert runner.fit(helpers.learner(model=lambda: Typed(4, 2)), helpers.loader()).steps == 3
    assert (
        sum("There is no in-memory replica" in getattr(event, "text", "") for event in events) == 1
    )
