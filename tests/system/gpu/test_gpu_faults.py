"""Workers, devices and links fail, and the run ends with the bits of an unbroken one."""

import gc
import os
import threading
import time

import fault_injection
import gpus
import helpers
import pytest
import torch
import torch.distributed as dist
from torch import nn

import raytrainer as rt
from raytrainer.distributed.nccl import NcclCommunicators
from raytrainer.distributed.torch_process_group import TorchProcessGroup

if gpus.SIMULATED:
    import fakecuda

pytestmark = pytest.mark.slow
WORKERS = 3
IMPATIENT = rt.Recovery(stall_seconds=8)


def fit(trainer, *blows, learner=None, **settings):
    events = helpers.Events()
    result = fault_injection.fit(
        trainer, *blows, learner=learner, workers=WORKERS, progress=events, **settings
    )
    return result, "\n".join(change.reason for change in events.of(rt.WorkersChanged))


def assert_recovers(trainer, *blows, saying, recovery=IMPATIENT, **settings):
    """The first run also waits for the workers that an earlier test has cost."""
    whole, said = fit(trainer, **settings)
    assert not said
    result, said = fit(trainer, *blows, recovery=recovery, **settings)
    assert saying in said
    fault_injection.assert_same_end(result, whole, lossy=True)
    return said


def strike(folder, blow, rank=1, hook="on_step_end", step=4):
    return fault_injection.Strike(folder / blow.__name__, blow, hook, step=step, rank=rank)


def before_collective(nth, blow):

    def arm():
        calls = []

        def hook(*_):
            calls.append(None)
            if len(calls) == nth:
                fakecuda.before_collective.remove(hook)
                blow()

        fakecuda.before_collective.append(hook)

    return arm


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("zero1", 2)])
def test_a_worker_is_killed(trainer, tmp_path, strategy, rank):
    blow = strike(tmp_path, fault_injection.kill, rank)
    assert_recovers(trainer, blow, saying=f"Worker {rank} died", strategy=strategy)


def synced():
    return nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4), helpers.noisy_model())


@pytest.mark.parametrize("own_sum", [False, True], ids=["SyncBatchNorm", "lockstep"])
def test_a_worker_is_killed_while_the_others_are_in_the_steps_own_sum(trainer, tmp_path, own_sum):
    armed = tmp_path / "armed"

    def step(model, batch):
        context = rt.context()
        due = model.training and (context.step, context.rank) == (5, 1)
        if due and armed.exists() and helpers.once(tmp_path / "killed"):
            fault_injection.kill()
        if own_sum and model.training:
            count = batch[0].new_ones(())
            dist.all_reduce(count)
            assert count == WORKERS, "The user's code trips over garbage"
        return helpers.mse(model, batch)

    parts = {
        "step": step,
        "lockstep": own_sum,
        "model": fault_injection.model if own_sum else synced,
    }
    parts["batch_scope"] = "global" if own_sum else "local"  # For torch's own SyncBatchNorm.
    arm = helpers.At(1, lambda _: armed.touch())
    assert_recovers(trainer, arm, saying="Worker 1 died", learner=parts)


def test_a_second_worker_is_lost_while_the_group_connects(trainer, tmp_path):
    def die_in_connecting():
        NcclCommunicators.connect = lambda *_: fault_injection.kill()

    blows = (
        strike(tmp_path, die_in_connecting, 0, step=3),
        strike(tmp_path, fault_injection.kill, 2),
    )
    said = assert_recovers(trainer, *blows, saying="Worker 2 died")
    assert ("Worker 0 died" in said, "stalled" in said) == (True, False)


def test_a_kernel_hangs(trainer, tmp_path):
    def hang():
        fakecuda.hang_kernel() if gpus.SIMULATED else torch.cuda._sleep(1 << 37)  # A minute.

    said = assert_recovers(trainer, strike(tmp_path, hang), saying="Worker 1 stalled")
    assert said.count("stalled") == 1


@gpus.simulated
def test_a_link_hangs(trainer, tmp_path):
    blow = strike(tmp_path, fakecuda.cut_link)
    assert_recovers(trainer, blow, saying="The workers stalled")


@gpus.simulated
@pytest.mark.parametrize("hook", ["on_step_end", "on_validation_end"])
def test_a_device_breaks_and_no_stall_is_waited_for(trainer, tmp_path, hook):
    blow = strike(tmp_path, fakecuda.break_device, 0, hook, step=7 if "step" in hook else 6)
    assert_recovers(trainer, blow, saying="Worker 0 lost its device (", recovery=rt.Recovery())


@gpus.simulated
@pytest.mark.parametrize(
    ("strategy", "nth"),
    [("ddp", 1), ("ddp", 2), ("zero1", 4)],
    ids=["gradients", "buffers", "weights"],
)
def test_no_step_is_kept_on_a_sum_that_a_neighbours_abort_has_filled(
    trainer, tmp_path, strategy, nth
):
    """Worker 0 dies in a sum, worker 1 aborts, and worker 2 hears of neither for a while."""

    def deafen():
        for group in gc.get_objects():
            if type(group) is TorchProcessGroup:
                flag = group._aborted.set
                group._aborted.set = lambda flag=flag: (time.sleep(2), flag())

    def die_in_it():
        fakecuda.cut_link()  # Its host goes on as far as it can.
        threading.Timer(1, fault_injection.kill).start()

    at = {"step": 10}  # In the next, no audit's collective stands before the update.
    blows = (
        strike(tmp_path, deafen, 2, **at),
        strike(tmp_path, before_collective(nth, die_in_it), 0, **at),
    )
    assert_recovers(trainer, *blows, saying="Worker 0 died", strategy=strategy)


def overrun():
    if gpus.SIMULATED:
        fakecuda.break_device("device-side assert triggered")
    else:
        torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.long, device="cuda")]


@pytest.mark.parametrize(("rank", "step"), [(1, 4), (0, 6)], ids=["unseen", "in validation"])
def test_a_failed_assertion_on_the_device_ends_the_run_and_the_others_save(
    trainer, tmp_path, rank, step
):
    def valid_step(model, batch):
        if (rt.context().rank, rt.context().step) == (rank, step) and helpers.once(
            tmp_path / "bad"
        ):
            overrun()
            torch.cuda.synchronize()
        return fault_injection.valid_step(model, batch)

    blows = (
        [strike(tmp_path, overrun, rank, step=step)] if step % fault_injection.EPOCH_STEPS else []
    )
    with pytest.raises(rt.TrainingError, match="device-side assert") as caught:
        fit(trainer, *blows, learner={"valid_step": valid_step}, name="r")
    assert caught.value.rank == rank
    assert rt.open_run(tmp_path / "runs" / "r").checkpoints[-1].step == step
    resumed, whole = fit(trainer, name="r")[0], fit(trainer)[0]
    fault_injection.assert_same_end(resumed, whole, lossy=True)


def test_a_worker_is_killed_in_predict(trainer, tmp_path):
    def predict(model, batch):
        if rt.context().rank == 1 and helpers.once(tmp_path / "killed"):
            os._exit(1)
        return model(batch[0])

    data, parts = gpus.loader(70), gpus.learner(predict_step=predict)
    found = trainer(workers=WORKERS).predict(parts, data)
    assert (tmp_path / "killed").exists()
    torch.testing.assert_close(found, gpus.network()(data.dataset.tensors[0]))
