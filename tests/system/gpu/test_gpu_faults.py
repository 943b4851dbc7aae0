"""Fails workers, GPUs and network links. The oracle is the same run without the fault."""

import gc
import os
import threading
import time

import fault_injection
import gpus
import helpers
import pytest
import recovery_checks
import servers
import torch
import torch.distributed as dist
from torch import nn

import raytrainer as rt
from raytrainer.distributed.nccl import NcclCommunicators
from raytrainer.distributed.torch_process_group import TorchProcessGroup

if gpus.SIMULATED:
    import fakecuda

WORKERS = 3
SHORT_STALL = rt.Recovery(stall_seconds=8)


def fit(trainer, *faults, **settings):
    """Train on three GPUs. Return the result, and the reasons for which the workers changed."""
    events = helpers.Events()
    result = fault_injection.fit(trainer, *faults, workers=WORKERS, progress=events, **settings)
    return result, "\n".join(change.reason for change in events.of(rt.WorkersChanged))


def reference_run(trainer, strategy="ddp", **settings):
    """Return the result of a run without faults, which tests with equal settings share."""
    result, reasons = recovery_checks.reference_run(trainer, fit, strategy=strategy, **settings)
    assert not reasons
    return result


def assert_recovers(trainer, *faults, reason, recovery=SHORT_STALL, **settings):
    """Check that faults are reported with `reason` and change nothing. Return all reasons."""
    expected = reference_run(trainer, **settings)
    result, reasons = fit(trainer, *faults, recovery=recovery, **settings)
    assert reason in reasons
    fault_injection.assert_same_end(result, expected, lossy=True)
    return reasons


def inject(folder, fault, rank=1, hook="on_step_end", step=4):
    """Return a callback that calls `fault` once, on one rank."""
    return fault_injection.Strike(folder / fault.__name__, fault, hook, step=step, rank=rank)


def before_collective(nth, fault):
    """Return a fault that calls `fault` just before the worker's nth NCCL collective from then."""

    def arm():
        calls = []

        def hook(*_):
            calls.append(None)
            if len(calls) == nth:
                fakecuda.before_collective.remove(hook)
                fault()

        fakecuda.before_collective.append(hook)

    return arm


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("zero1", 2)])
def test_killed_worker_is_replaced(trainer, tmp_path, strategy, rank):
    fault = inject(tmp_path, fault_injection.kill, rank)
    assert_recovers(trainer, fault, reason=f"Worker {rank} died", strategy=strategy)


@pytest.mark.parametrize(
    "nth", [0, pytest.param(5, marks=gpus.simulated_only)], ids=["hook", "backward"]
)
def test_killed_fsdp_worker_leaves_no_garbage_in_the_shards(trainer, tmp_path, nth):
    kill = before_collective(nth, fault_injection.kill) if nth else fault_injection.kill
    recovery = rt.Recovery(spare_every=rt.Every(steps=2))
    fault = inject(tmp_path, kill)
    assert_recovers(trainer, fault, reason="Worker 1 died", strategy="fsdp", recovery=recovery)


def sync_batch_norm_model():
    return nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4), helpers.noisy_model())


@pytest.mark.parametrize("has_all_reduce", [False, True], ids=["SyncBatchNorm", "lockstep"])
def test_kill_while_the_others_wait_in_a_collective_of_the_step(trainer, tmp_path, has_all_reduce):
    armed = tmp_path / "armed"

    def step(model, batch):
        context = rt.context()
        is_due = model.training and (context.step, context.rank) == (5, 1)
        if is_due and armed.exists() and helpers.once(tmp_path / "killed"):
            fault_injection.kill()
        if has_all_reduce and model.training:
            count = batch[0].new_ones(())
            dist.all_reduce(count)
            assert count == WORKERS, "The all-reduce has returned garbage"
        return helpers.mse(model, batch)

    options = {
        "step": step,
        "lockstep": has_all_reduce,
        "model": fault_injection.model if has_all_reduce else sync_batch_norm_model,
    }
    options["batch_scope"] = (
        "global" if has_all_reduce else "local"
    )  # For torch's own SyncBatchNorm.
    arm = helpers.At(1, lambda _: armed.touch())
    assert_recovers(trainer, arm, reason="Worker 1 died", learner=options)


def test_second_kill_while_nccl_connects(trainer, tmp_path):
    def die_while_connecting():
        NcclCommunicators.connect = lambda *_: fault_injection.kill()

    faults = (
        inject(tmp_path, die_while_connecting, 0, step=3),
        inject(tmp_path, fault_injection.kill, 2),
    )
    reasons = assert_recovers(trainer, *faults, reason="Worker 2 died")
    assert ("Worker 0 died" in reasons, "stalled" in reasons) == (True, False)


def test_hung_kernel_is_reported_as_one_stall(trainer, tmp_path):
    def hang():
        fakecuda.hang_kernel() if gpus.SIMULATED else torch.cuda._sleep(1 << 37)  # A minute.

    reasons = assert_recovers(trainer, inject(tmp_path, hang), reason="Worker 1 stalled")
    assert reasons.count("stalled") == 1


@gpus.simulated_only
def test_hung_link_is_reported_as_a_stall_of_all(trainer, tmp_path):
    fault = inject(tmp_path, fakecuda.cut_link)
    assert_recovers(trainer, fault, reason="The workers stalled")


# With these, torch ends a process soon after any error.
FATAL_SETTINGS = {
    "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "0",
    "TORCH_NCCL_COORD_CHECK_MILSEC": "10",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
    "TORCH_NCCL_ENABLE_MONITORING": "1",
    "TORCH_NCCL_DESYNC_DEBUG": "1",
}


def model_under_fatal_settings():
    if "NCCL_RUNTIME_CONNECT" in os.environ:  # This is a worker, which has set its own variables.
        os.environ.update(FATAL_SETTINGS)
    return fault_injection.model()


@gpus.simulated_only
def test_error_that_nccl_notices_first_costs_one_recovery(trainer, tmp_path):
    """The link of rank 0 fails. Rank 1 dies only when the workers abort because of that."""

    def die_on_abort():
        fakecuda.before_abort.append(lambda _: fault_injection.kill())

    faults = (inject(tmp_path, die_on_abort, step=3), inject(tmp_path, fakecuda.fail_link, 0))
    options = {"model": model_under_fatal_settings}
    reasons = assert_recovers(trainer, *faults, reason="Worker 1 died", learner=options)
    assert (reasons.count("Worker"), "stalled" in reasons) == (1, False)


def step_with_outstanding_all_reduces(model, batch):
    works = [dist.all_reduce(batch[0].new_ones(()), async_op=True) for _ in range(2)]
    fakecuda.launch_compiled_kernel()
    for work in works:
        work.wait()
    return helpers.mse(model, batch)


@gpus.simulated_only
@pytest.mark.parametrize("fault", ["network error", "compiled kernel"])
def test_lost_peer_in_the_steps_own_collectives(trainer, tmp_path, fault):
    """NCCL's error is not the step's, and no kernel launch keeps the survivors from aborting."""
    is_kill = fault == "compiled kernel"
    reasons = assert_recovers(
        trainer,
        inject(
            tmp_path, before_collective(1, fault_injection.kill if is_kill else fakecuda.fail_link)
        ),
        reason="Worker 1 died" if is_kill else "connection",
        learner={"step": step_with_outstanding_all_reduces, "lockstep": True},
    )
    assert "stalled" not in reasons


@gpus.simulated_only
@pytest.mark.parametrize("hook", ["on_step_end", "on_validation_end"])
def test_broken_device_is_replaced_without_waiting_for_a_stall(trainer, tmp_path, hook):
    fault = inject(tmp_path, fakecuda.break_device, 0, hook, step=7 if "step" in hook else 6)
    assert_recovers(trainer, fault, reason="Worker 0 lost its device (", recovery=rt.Recovery())


@gpus.simulated_only
@pytest.mark.parametrize(
    ("strategy", "nth"),
    [("ddp", 1), ("ddp", 2), ("zero1", 4)],
    ids=["gradients", "buffers", "weights"],
)
def test_step_is_dropped_if_a_peers_abort_corrupts_a_collective(trainer, tmp_path, strategy, nth):
    """Rank 0 dies in a collective, rank 1 aborts, and rank 2 learns of neither for a while."""

    def delay_abort():
        for group in gc.get_objects():
            if type(group) is TorchProcessGroup:
                set_aborted = group._aborted.set
                group._aborted.set = lambda set_aborted=set_aborted: (time.sleep(2), set_aborted())

    def die_in_collective():
        fakecuda.cut_link()  # Its host goes on as far as it can.
        threading.Timer(1, fault_injection.kill).start()

    at = {"step": 10}  # In the next step, no consistency check runs before the update.
    faults = (
        inject(tmp_path, delay_abort, 2, **at),
        inject(tmp_path, before_collective(nth, die_in_collective), 0, **at),
    )
    assert_recovers(trainer, *faults, reason="Worker 0 died", strategy=strategy)


def index_out_of_bounds():
    """Trigger a device-side assert, which the host sees only when it next synchronizes."""
    if gpus.SIMULATED:
        fakecuda.break_device("device-side assert triggered")
    else:
        torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.long, device="cuda")]


@pytest.mark.parametrize(
    ("rank", "step"), [(1, 4), (0, 6)], ids=["unsynchronized", "in validation"]
)
def test_device_side_assert_fails_the_run_and_the_others_save(trainer, tmp_path, rank, step):
    def valid_step(model, batch):
        is_due = (rt.context().rank, rt.context().step) == (rank, step)
        if is_due and helpers.once(tmp_path / "bad"):
            index_out_of_bounds()
            torch.cuda.synchronize()
        return fault_injection.valid_step(model, batch)

    faults = (
        [inject(tmp_path, index_out_of_bounds, rank, step=step)]
        if step % fault_injection.EPOCH_STEPS
        else []
    )
    with pytest.raises(rt.TrainingError, match="device-side assert") as caught:
        fit(trainer, *faults, learner={"valid_step": valid_step}, name="r")
    assert caught.value.rank == rank
    assert rt.open_run(tmp_path / "runs" / "r").checkpoints[-1].step == step
    resumed, _ = fit(trainer, name="r")
    fault_injection.assert_same_end(resumed, reference_run(trainer), lossy=True)


def test_predict_survives_a_kill(trainer, tmp_path):
    def predict(model, batch):
        if rt.context().rank == 1 and helpers.once(tmp_path / "killed"):
            os._exit(1)
        return model(batch[0])

    data, learner = gpus.loader(70), gpus.learner(predict_step=predict)
    predictions = trainer(workers=WORKERS).predict(learner, data)
    assert (tmp_path / "killed").exists()
    torch.testing.assert_close(predictions, gpus.network()(data.dataset.tensors[0]))


RESTARTING_SCRIPT = """
    import os, sys, fakecuda, gpus, helpers, torch.distributed as dist, raytrainer as rt

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    os.environ["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"] = "0" if attempt else "480"
    os.environ["TORCH_NCCL_COORD_CHECK_MILSEC"] = "1"
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    if "starts" in sys.argv:
        dist.init_process_group("nccl")

    def fail(context):
        if (attempt, context.rank) == (0, 1):
            fakecuda.fail_link()

    data, saves = gpus.loader(), rt.Checkpoints(every=rt.Every(steps=2))
    settings = {"checkpoints": saves, "callbacks": [helpers.At(5, fail)], "loggers": []}
    result = rt.Trainer(name="r", epochs=1, **settings).fit(gpus.learner(), data)
    gpus.assert_close(result.model, gpus.plain_loop(data))
    sys.stdout.write(f"Finished in attempt {attempt};")  # One write, since the ranks share a pipe.
"""


@gpus.simulated_only
@pytest.mark.usefixtures("forked_scripts")
@pytest.mark.parametrize(
    "arguments", [[], ["starts"]], ids=["group_of_raytrainer", "group_of_the_script"]
)
def test_network_error_under_torchrun_costs_one_restart(tmp_path, monkeypatch, arguments):
    monkeypatch.setenv("PET_MAX_RESTARTS", "1")
    output = servers.torchrun(RESTARTING_SCRIPT, *arguments, cwd=tmp_path)
    assert output.count("Finished in attempt 1") == 2
