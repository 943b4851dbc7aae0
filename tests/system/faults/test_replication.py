"""State that only one worker holds is lost with it, and the others go back to a spare copy."""

import block_models
import fault_injection
import helpers
import pytest
from fault_injection import BEST, Strike
from ray.train import ScalingConfig
from torch.utils.data import DataLoader

import raytrainer as rt

OFTEN = rt.Recovery(spare_every=rt.Every(steps=4))
ALL = list(range(1, 13))


def fit(trainer, tmp_path, *blows, **settings):
    """The result, and the steps that worker 0 has ended."""
    steps = block_models.Steps(tmp_path / "steps")
    result = fault_injection.fit(trainer, steps, *blows, **{"recovery": OFTEN, **settings})
    return result, steps.done()


def blow_at(tmp_path, step, rank, blow=fault_injection.kill, **options):
    return Strike(tmp_path / f"struck-{step}", blow, "on_step_end", step=step, rank=rank, **options)


@pytest.mark.parametrize(("strategy", "rank"), [("fsdp", 0), ("zero1", 1), ("main", 0)])
def test_a_loss_costs_the_steps_since_the_spare_copy(trainer, tmp_path, strategy, rank):
    own = {"workers": 2, "strategy": strategy, "checkpoints": None}
    result, done = fit(trainer, tmp_path, blow_at(tmp_path, 7, rank), **own)
    assert done == ALL[:7] + ALL[4:]
    fault_injection.assert_same_end(result, fault_injection.fit(trainer, **own))


def test_an_elastic_run_goes_on_with_fewer_and_survives_a_second_loss(trainer, tmp_path):
    steps, data = block_models.Steps(tmp_path / "steps"), helpers.loader()
    result = trainer(
        epochs=4,
        workers=ScalingConfig(num_workers=(1, 3)),
        strategy="fsdp",
        recovery=OFTEN,
        checkpoints=None,
        callbacks=[steps, blow_at(tmp_path, 6, 1), blow_at(tmp_path, 7, 0)],
    ).fit(block_models.learner(), data)
    assert steps.notes.rows()[5:7] == [(6, 3), (5, 2)]
    assert steps.done() == [*ALL[:6], 5, 6, 7, *ALL[5:]]
    helpers.assert_close(result.model, block_models.plain_loop(data, epochs=4), 2e-5)


def test_a_preempted_worker_costs_no_step_even_without_spare_copies(trainer, tmp_path):
    own = {"workers": 2, "strategy": "fsdp", "checkpoints": None}
    blow, never = blow_at(tmp_path, 5, 1, fault_injection.preempt), rt.Recovery(spare_every=None)
    result, done = fit(trainer, tmp_path, blow, recovery=never, **own)
    assert done == ALL
    fault_injection.assert_same_end(result, fault_injection.fit(trainer, **own))


def test_without_room_for_a_spare_copy_the_run_says_so_and_uses_its_checkpoints(trainer, tmp_path):
    class Short(rt.Callback):
        def on_step_end(self, context):
            from raytrainer.utils import machine

            vars(self).setdefault("real", machine.free_memory)
            machine.free_memory = (lambda: 0) if context.step == 4 else self.real

    own, events = {"workers": 2, "strategy": "zero1"}, helpers.Events()
    _, done = fit(trainer, tmp_path, Short(), blow_at(tmp_path, 5, 1), progress=events, **own)
    assert done[:5] == ALL[:5]
    assert done[5] < 5
    assert any("A spare copy would take" in getattr(event, "text", "") for event in events)


def test_shards_that_remember_their_place(trainer, tmp_path):
    def run(*callbacks):
        data = rt.Shards(lambda shard: Remembering(list(helpers.loader(96, 4))[shard.rank :: 2]))
        own = trainer(workers=2, recovery=OFTEN, checkpoints=None, callbacks=callbacks)
        return own.fit(helpers.learner(), data)

    steps = block_models.Steps(tmp_path / "steps")
    helpers.assert_same_bits(run(steps, blow_at(tmp_path, 7, 0)).model, run().model)
    assert steps.done() == ALL[:7] + ALL[4:]


class Remembering:
    def __init__(self, batches):
        self.batches, self.at = batches, 0

    def __iter__(self):
        while self.at < len(self.batches):
            self.at += 1
            yield self.batches[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize(
    ("call", "rank"),
    [
        ("state.shelves:Shelves.put", 1),
        ("state.shelves:Shelves.fetch", 0),
        ("state.scribes:Scribes._write", 1),
        ("state.scribes:Scribes._write", 0),
        ("comm.torch_group:TorchGroup.reduce_scatter", 1),
    ],
)
def test_a_kill_within_a_sharded_save_or_backward_pass(trainer, tmp_path, call, rank):
    own = {"workers": 2, "strategy": "fsdp"}
    blow = Strike(
        tmp_path / "struck",
        fault_injection.kill,
        "on_epoch_end",
        then=f"raytrainer.{call}",
        rank=rank,
    )
    result, done = fit(trainer, tmp_path, blow, **own)
    assert (tmp_path / f"struck-{rank}").exists()
    assert done.count(BEST - 2) == 1
    fault_injection.assert_same_end(result, fault_injection.fit(trainer, **own))


def test_predictions_are_each_written_once_through_a_kill(trainer, tmp_path):
    import pyarrow.parquet as pq

    def step(model, batch):
        if 30 in batch and helpers.once(tmp_path / "struck"):
            fault_injection.kill()
        return model(batch[:, None].float().expand(-1, 4))

    own, learner = trainer(workers=2, strategy="fsdp"), block_models.learner(predict_step=step)
    data = DataLoader(range(40), 4)
    table = pq.read_table(own.predict(learner, data, output=tmp_path / "out")).sort_by("index")
    assert table.to_pydict() == {
        "index": list(range(40)),
        "preds": own.predict(learner, data).tolist(),
    }
