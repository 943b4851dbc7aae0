"""Defines the faults that `chaos.py` injects, by name.

An injector takes the run and a random generator. It returns a short description of its victim, once
the fault has been seen to take effect. If the victim has already exited, it raises
`psutil.NoSuchProcess`, and the fault does not count.
"""

import contextlib
import os
import time
from functools import partial
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import processes
import psutil

from faults.points import POINTS, Trap
from faults.supervisor import CheckFailedError
from raytrainer.run import open_run

TRAINING_WORKER = "TrainWorker.train"  # A starting worker has another process title.
_EXIT_CODES = {SIGKILL: [-SIGKILL], SIGTERM: [143], SIGINT: [-SIGINT, 130]}


def _signal_and_wait(run, victims, signal):
    """Send `signal` to the victims, and wait until they have exited. Signal 0 only waits."""
    for victim in victims:
        victim.send_signal(signal)
    run.wait_until(lambda: not any(map(processes.is_alive, victims)), "the victim's end")
    return "pid " + ", ".join(str(victim.pid) for victim in victims)


def signal_actor(name, signal, run, rng):
    """End a random actor whose process title matches `name`, by sending it `signal`."""
    return _signal_and_wait(run, [_pick(run.actors(name), rng)], signal)


def kill_workers(run, rng):
    """Kill all training workers at once."""
    return _signal_and_wait(run, run.actors(TRAINING_WORKER), SIGKILL)


def freeze_worker(run, rng):
    """Suspend a random worker with SIGSTOP until training goes on without it.

    Half of the victims are then continued. The run itself must clean up the others.
    """
    victim, continues = _pick(run.actors(TRAINING_WORKER), rng), rng.random() < 0.5
    victim.send_signal(SIGSTOP)
    run.wait_for_step()
    if continues:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(SIGCONT)
    return f"pid {victim.pid}" + ", continued" * continues


def signal_driver(send, signal, run, rng):
    # A resumed run keeps its old status until the driver has heard that it started.
    """Signal the driver with `send`, check the stored status and checkpoint, and relaunch."""
    run.wait_until(lambda: open_run(run.path).status == "running", "its status", period=0.01)
    step, pid = run.throttle.progress.step, run.driver.pid
    send(pid, signal)
    run.wait_for_exit(*_EXIT_CODES[signal])
    stored = open_run(run.path)
    if stored.status != ("crashed" if signal == SIGKILL else "interrupted"):
        raise CheckFailedError(f"After {signal.name} the run's status is {stored.status}")
    saved_step = max((checkpoint.step for checkpoint in stored.checkpoints), default=0)
    if signal != SIGKILL and saved_step < step:
        raise CheckFailedError(f"{signal.name} came after step {step}, but saved step {saved_step}")
    run.launch()
    return f"pid {pid}, resumes at step {saved_step}"


def kill_at_point(name, run, rng):
    """End a worker at the named point, usually with SIGKILL and otherwise with SIGTERM.

    A point in a regroup is reached by ending another worker first.
    """
    point = POINTS[name]
    run.wait_until(
        lambda: run.throttle.progress.workers == run.max_workers, "all workers were back"
    )
    rank = 0 if point.first_only else rng.randrange(run.max_workers)
    signal = SIGTERM if rng.random() < 0.2 else SIGKILL
    trap = Trap(run.folder)
    trap.set(name, None if point.hook == "on_start" else rank, signal)
    run.throttle.allow(run.throttle.progress.step + 50)
    if point.in_regroup:
        armed_pid = point.hook != "on_start" and run.wait_until(trap.armed, "the trap to be armed")
        others = [worker for worker in run.actors(TRAINING_WORKER) if worker.pid != armed_pid]
        _signal_and_wait(run, [_pick(others, rng)], rng.choice([SIGKILL, SIGTERM]))
    victim = run.wait_until(trap.sprung, name)
    with contextlib.suppress(psutil.NoSuchProcess):
        _signal_and_wait(run, [psutil.Process(victim)], 0)
    return f"{signal.name} to pid {victim}"


def raise_in_a_hook(run, rng):
    """Make a callback hook raise, check that the run saved its last step, and relaunch."""
    name = rng.choice(["in on_step_end", "in on_validation_end", "in on_epoch_end"])
    trap = Trap(run.folder)
    trap.set(name, 0 if run.elastic else rng.randrange(run.max_workers), None)
    run.throttle.allow(run.throttle.progress.step + 50)
    run.wait_for_exit(1)
    stored = open_run(run.path)
    if not trap.sprung() or stored.checkpoint().step < run.throttle.progress.step:
        raise CheckFailedError(f"After an error {name}, the run is {stored.reason}")
    run.launch()
    return f"{name}, resumes at step {stored.checkpoint().step}"


def fail_device(fault, run, rng):
    """Call the CUDA simulator's function `fault` in a random worker, at a random point.

    A worker whose device has failed must exit. After a fault of its link, the worker need not.
    """
    victim, name = _call_in_worker(f"fakecuda:{fault}", run, rng)
    if not fault.endswith("_link"):
        with contextlib.suppress(psutil.NoSuchProcess):
            _signal_and_wait(run, [psutil.Process(victim)], 0)
    return f"pid {victim}, {name}"


def kill_after_nccl_error(run, rng):
    """Make NCCL report an error in a random worker, which dies only when it then aborts."""
    victim, name = _call_in_worker("faults.injection_callback:fail_link_and_die", run, rng)
    with contextlib.suppress(psutil.NoSuchProcess):
        _signal_and_wait(run, [psutil.Process(victim)], 0)
    return f"pid {victim}, {name}"


def _call_in_worker(function, run, rng):
    """Call the named function in a random worker at a random point. Return its pid and point."""
    name = rng.choice(
        [n for n, point in POINTS.items() if not (point.first_only or point.in_regroup)]
    )
    run.wait_until(
        lambda: run.throttle.progress.workers == run.max_workers, "all workers were back"
    )
    trap = Trap(run.folder)
    trap.set(name, rng.randrange(run.max_workers), function)
    run.throttle.allow(run.throttle.progress.step + 50)
    return run.wait_until(trap.sprung, name), name


def kill_mlflow(run, rng):
    """Kill the MLflow server, which stays down until the next fault has been injected too."""
    run.server.wait_until_healthy()
    run.server.kill()
    time.sleep(rng.uniform(1, 3))
    return "server killed"


def _pick(candidates, rng):
    """Return a random candidate, drawing exactly one number however many there are."""
    return candidates[int(rng.random() * len(candidates))]


MLFLOW_OUTAGE = "MLflow outage"
DEVICE_FAULTS = {
    "kernel hangs": partial(fail_device, "hang_kernel"),
    "link hangs": partial(fail_device, "cut_link"),
    "link fails": partial(fail_device, "fail_link"),
    "NCCL notices first": kill_after_nccl_error,
    "device breaks": partial(fail_device, "break_device"),
}
RAY_DATA_FAULTS = {"data coordinator killed": partial(signal_actor, "DataCoordinator", SIGKILL)}
INJECTORS = {
    "worker killed": partial(signal_actor, TRAINING_WORKER, SIGKILL),
    "all workers killed": kill_workers,
    "worker frozen": freeze_worker,
    "SIGTERM to a worker": partial(signal_actor, TRAINING_WORKER, SIGTERM),
    "coordinator killed": partial(signal_actor, "StepCoordinator", SIGKILL),
    "metrics actor killed": partial(signal_actor, "MetricsActor", SIGKILL),
    "driver killed": partial(signal_driver, os.kill, SIGKILL),
    "SIGTERM to the driver": partial(signal_driver, os.kill, SIGTERM),
    "SIGINT to the driver": partial(signal_driver, os.kill, SIGINT),
    "SIGTERM to its group": partial(signal_driver, os.killpg, SIGTERM),
    "SIGINT to its group": partial(signal_driver, os.killpg, SIGINT),
    MLFLOW_OUTAGE: kill_mlflow,
    "a hook raises": raise_in_a_hook,
    **{f"worker ended {name}": partial(kill_at_point, name) for name in POINTS},
    **RAY_DATA_FAULTS,
    **(DEVICE_FAULTS if "FAKECUDA" in os.environ else {}),
}
# The effect of these faults depends most on their timing, so they are drawn more often.
FREQUENT_FAULTS = ["worker killed"] * 3 + [
    "coordinator killed",
    "metrics actor killed",
    "driver killed",
]
FREQUENT_FAULTS += [*DEVICE_FAULTS, *[*RAY_DATA_FAULTS] * 8]
