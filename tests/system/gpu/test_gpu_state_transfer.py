"""A worker gets its state over NCCL, in little extra memory, and uses none that an abort spoilt."""

import json
from functools import partial

import fault_injection
import gpus
import helpers
import pytest
import torch
from torch import nn

import raytrainer as rt
from raytrainer.distributed.process_group import BUCKET_BYTES

if gpus.SIMULATED:
    import fakecuda

pytestmark = gpus.simulated_only

TABLE_BYTES = 2 * BUCKET_BYTES


class Watched(nn.Module):
    """Has a constant table, and records the NCCL broadcasts and the memory since it was built."""

    def __init__(self, table_bytes):
        super().__init__()
        self.network = gpus.network()
        self.table = nn.Parameter(torch.ones(table_bytes // 4), requires_grad=False)
        self.seen = seen = {"broadcasts": [], "moments": []}

        def count(name, tensor):
            seen["broadcasts"] += [tensor.nbytes] * (name == "broadcast")

        self.unhook = partial(fakecuda.before_collective.remove, count)
        fakecuda.before_collective.append(count)
        torch.cuda.reset_peak_memory_stats()

    def forward(self, inputs):
        return self.network(inputs)

    def report(self, path):
        """Write what has been seen, the first time that this is called."""
        if self.unhook is not None:
            self.unhook, _ = None, self.unhook()
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            is_intact = bool((self.table == 1).all())
            with path.open("a") as file:
                print(json.dumps(self.seen | {"extra": extra, "is_intact": is_intact}), file=file)


def adam(model):
    """Return an Adam that records the devices on which its saved state reaches it."""

    def record(_, saved):
        for state in saved["state"].values():
            model.seen["moments"].append([state[key].device.type for key in ("exp_avg", "step")])

    optimizer = torch.optim.Adam(model.network.parameters())
    optimizer.register_load_state_dict_pre_hook(record)
    return optimizer


class Report(rt.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_start(self, context):
        context.model.report(self.folder / f"{context.step} {context.rank}")


def reports(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_came_over_nccl(seen):
    assert seen["is_intact"]
    assert TABLE_BYTES < sum(seen["broadcasts"]) < 1.1 * TABLE_BYTES
    assert len(seen["broadcasts"]) <= 4, "Small tensors are packed"
    assert seen["extra"] < 1.1 * BUCKET_BYTES


def fit(trainer, folder, *faults, table_bytes=TABLE_BYTES, **settings):
    learner = gpus.learner(model=partial(Watched, table_bytes), optimizer=adam)
    callbacks = [Report(folder), *faults]
    runner = trainer(name="run", workers=2, callbacks=callbacks, **settings)
    return runner.fit(learner, gpus.loader())


def test_state_of_a_join_a_resume_and_an_evaluation_goes_over_nccl(trainer, tmp_path):
    kill = fault_injection.Strike(tmp_path / "kill", fault_injection.kill, "on_step_end", step=2)
    kill.rank = 1
    fit(trainer, tmp_path, kill, max_steps=3)
    result = fit(trainer, tmp_path, max_steps=4)
    joined = next(path for path in (tmp_path / "1 1", tmp_path / "2 1") if path.exists())
    for (seen,) in map(reports, [joined, tmp_path / "3 0", tmp_path / "3 1"]):
        assert_came_over_nccl(seen)
        assert seen["moments"] == [["cuda", "cpu"]] * 4

    def step(model, batch):
        model.report(tmp_path / f"evaluated {rt.context().rank}")
        return gpus.step(model, batch)

    learner = gpus.learner(model=partial(Watched, TABLE_BYTES), step=step)
    data = {"test": gpus.loader(32)}
    trainer(workers=2).evaluate(learner, data, checkpoint=result.checkpoint_path)
    assert_came_over_nccl(*reports(tmp_path / "evaluated 1"))


def test_state_from_an_aborted_broadcast_is_not_used(trainer, tmp_path):
    """Rank 1 is lost, and rank 0 dies while it broadcasts the state to the replacement."""

    def die_in_next_state_transfer():
        def hook(name, _):
            if name == "broadcast" and (tmp_path / "lost-1").exists():
                fault_injection.kill()

        fakecuda.before_collective.append(hook)

    at = {"hook": "on_step_end", "step": 2}
    faults = (
        fault_injection.Strike(tmp_path / "armed", die_in_next_state_transfer, rank=0, **at),
        fault_injection.Strike(tmp_path / "lost", fault_injection.kill, rank=1, **at),
    )
    events = helpers.Events()
    fit(trainer, tmp_path, *faults, table_bytes=64, max_steps=3, progress=events)
    assert "Worker 0 died" in "".join(change.reason for change in events.of(rt.WorkersChanged))
    assert all(seen["is_intact"] for path in tmp_path.glob("? ?") for seen in reports(path))


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_preempted_worker_hands_every_kind_of_state_over(trainer, tmp_path, strategy):
    settings, events = {"workers": 2, "strategy": strategy}, helpers.Events()
    preempt = fault_injection.Strike(
        tmp_path / "preempted", fault_injection.preempt, "on_step_end", step=2, rank=0
    )
    result = fault_injection.fit(trainer, preempt, progress=events, **settings)
    assert events.of(rt.WorkersChanged)
    fault_injection.assert_same_end(result, fault_injection.fit(trainer, **settings))
