"""All workers write a checkpoint, and any others go on from it."""

import os
from pathlib import Path

import block_models
import fault_injection
import helpers
import pytest
import torch
from block_models import Block, Net

import raytrainer as rt

SHARDED = {"workers": 3, "strategy": "fsdp"}


def test_a_run_moves_between_worker_counts_and_strategies(trainer):
    learner, data = block_models.learner(ema=0.5), helpers.loader()
    ways = [
        (3, "fsdp"),
        (2, "zero1"),
        (2, "fsdp"),
        (2, "ddp"),
        (4, rt.FSDP(replicas=2)),
        (0, "ddp"),
    ]
    for steps, (workers, strategy) in enumerate(ways, 1):
        own = trainer(name="r", max_steps=2 * steps, workers=workers, strategy=strategy)
        result = own.fit(learner, data)
    helpers.assert_close(result.model, trainer(max_steps=12).fit(learner, data).model, 2e-5)


def test_each_worker_writes_whole_tensors_in_hugging_faces_layout(trainer):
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


def test_a_stop_within_an_epoch_resumes_to_the_same_bits(trainer):
    fault_injection.fit(trainer, helpers.stop_at(5), name="r", **SHARDED)
    fault_injection.assert_same_end(
        fault_injection.fit(trainer, name="r", **SHARDED), fault_injection.fit(trainer, **SHARDED)
    )


@pytest.mark.parametrize("name", ["model-00002-*", "state-00003-*", "model.*.json"])
def test_any_damaged_part_sends_the_run_to_the_checkpoint_before(trainer, name):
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


@pytest.mark.parametrize("where", ["forward", "backward", "hook", "validation"])
def test_an_error_on_one_worker_saves_the_last_step(trainer, tmp_path, where):
    def fail(here, step):
        context = rt.context()
        if (here, context.step, context.rank) == (where, step, 1) and helpers.once(
            tmp_path / "failed"
        ):
            raise KeyError("the first time")

    class Brittle(Block):
        def forward(self, inputs):
            fail(*(("forward", 4) if self.training else ("validation", 3)))
            if (output := super().forward(inputs)).requires_grad:
                output.register_hook(lambda _: fail("backward", 4))
            return output + 0

    def look(context):
        fail("hook", 3)
        context.log("slope", context.model.stem.weight.grad.sum())
        context.model.stem.bias.data.mul_(0.5)

    def fit(name):
        own = trainer(name=name, epochs=2, callbacks=[helpers.At(3, look)], **SHARDED)
        return own.fit(
            block_models.learner(model=lambda: Net(Brittle)), helpers.loader(), helpers.loader()
        )

    with pytest.raises(rt.TrainingError, match=r"Worker 1 failed.*KeyError.*step 3 stands"):
        fit("r")
    resumed, whole = fit("r"), fit("whole")
    helpers.assert_same_bits(resumed.model, whole.model)
    assert resumed.history == whole.history


def test_a_step_with_collectives_of_its_own(trainer):
    def step(model, batch):
        torch.distributed.all_reduce(count := torch.ones(()))
        if (rt.context().step, rt.context().rank) == (3, 1):
            raise KeyError(count.item())
        return helpers.mse(model, batch)

    learner, data = block_models.learner(step=step, lockstep=True), helpers.loader(24)
    with pytest.raises(rt.TrainingError, match=r"KeyError: 2.0.*step 2 stands"):
        trainer(workers=2, strategy="fsdp").fit(learner, data)


def test_check_takes_a_sharded_trainer(trainer, pool):
    assert trainer(strategy="fsdp").check(block_models.learner(), helpers.loader()).findings == []


def test_a_module_that_loads_its_own_way_finds_its_tensors_untouched(trainer):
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


def test_state_that_no_snapshot_can_hold_does_without_spare_copies(trainer):
    class Typed(torch.nn.Linear):
        def get_extra_state(self):
            return torch.float32

        def set_extra_state(self, state):
            pass

    often, events = rt.Recovery(spare_every=rt.Every(steps=1)), helpers.Events()
    own = trainer(workers=2, strategy="zero1", checkpoints=None, recovery=often, progress=events)
    assert own.fit(helpers.learner(model=lambda: Typed(4, 2)), helpers.loader()).steps == 3
    assert sum("There is no spare copy" in getattr(event, "text", "") for event in events) == 1
