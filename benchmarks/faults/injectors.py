"""The faults. Each returns once it has been seen to take effect, with a few words on its victim.

A victim that has vanished by itself raises `psutil.NoSuchProcess`, and the fault does not count.
"""

import contextlib
import os
import time
from functools import partial
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import processes
import psutil

from faults.points import POINTS, Trap
from faults.supervisor import BrokenPromiseError
from raytrainer.run import open_run

SEATED = "TrainWorker.train"  # A worker that is still starting has another title.
_EXIT_CODES = {SIGKILL: [-SIGKILL], SIGTERM: [143], SIGINT: [-SIGINT, 130]}


def _end(run, victims, signal):
    for victim in victims:
        victim.send_signal(signal)
    run.wait_until(lambda: not any(map(processes.is_alive, victims)), "the victim's end")
    return "pid " + ", ".join(str(victim.pid) for victim in victims)


def signal_actor(name, signal, run, luck):
    return _end(run, [_one(run.actors(name), luck)], signal)


def kill_workers(run, luck):
    return _end(run, run.actors(SEATED), SIGKILL)


def freeze_worker(run, luck):
    """Half of them thaw once they have been replaced. The rest are the run's to clear away."""
    victim, thaws = _one(run.actors(SEATED), luck), luck.random() < 0.5
    victim.send_signal(SIGSTOP)
    run.await_step()
    if thaws:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(SIGCONT)
    return f"pid {victim.pid}" + ", thawed" * thaws


def signal_driver(send, signal, run, luck):
    # A resumed run keeps its old status until the driver has heard that it started.
    run.wait_until(lambda: open_run(run.path).status == "running", "its status", period=0.01)
    step, pid = run.pace.progress.step, run.driver.pid
    send(pid, signal)
    run.await_exit(*_EXIT_CODES[signal])
    stored = open_run(run.path)
    if stored.status != ("crashed" if signal == SIGKILL else "interrupted"):
        raise BrokenPromiseError(f"After {signal.name} the run's status is {stored.status}")
    saved = max((checkpoint.step for checkpoint in stored.checkpoints), default=0)
    if signal != SIGKILL and saved < step:
        raise BrokenPromiseError(f"{signal.name} came after step {step}, but saved step {saved}")
    run.launch()
    return f"pid {pid}, resumes at step {saved}"


def strike_at(name, run, luck):
    """Mostly with SIGKILL. A point in a regroup is reached by ending another worker first."""
    point = POINTS[name]
    run.wait_until(lambda: run.pace.progress.workers == run.most, "all workers were back")
    rank = 0 if point.first_only else luck.randrange(run.most)
    blow = SIGTERM if luck.random() < 0.2 else SIGKILL
    trap = Trap(run.folder)
    trap.set(name, None if point.hook == "on_start" else rank, blow)
    run.pace.allow(run.pace.progress.step + 50)
    if point.in_regroup:
        armed = point.hook != "on_start" and run.wait_until(trap.armed, "the trap to be armed")
        others = [each for each in run.actors(SEATED) if each.pid != armed]
        _end(run, [_one(others, luck)], luck.choice([SIGKILL, SIGTERM]))
    victim = run.wait_until(trap.sprung, name)
    with contextlib.suppress(psutil.NoSuchProcess):
        _end(run, [psutil.Process(victim)], 0)
    return f"{blow.name} to pid {victim}"


def raise_in_a_hook(run, luck):
    name = luck.choice(["in on_step_end", "in on_validation_end", "in on_epoch_end"])
    trap = Trap(run.folder)
    trap.set(name, 0 if run.elastic else luck.randrange(run.most), None)
    run.pace.allow(run.pace.progress.step + 50)
    run.await_exit(1)
    stored = open_run(run.path)
    if not trap.sprung() or stored.checkpoint().step < run.pace.progress.step:
        raise BrokenPromiseError(f"After an error {name}, the run is {stored.reason}")
    run.launch()
    return f"{name}, resumes at step {stored.checkpoint().step}"


def fail_device(fault, run, luck):
    """With a function of the simulator's. A worker whose device has failed must go."""
    name = luck.choice(
        [n for n, point in POINTS.items() if not (point.first_only or point.in_regroup)]
    )
    run.wait_until(lambda: run.pace.progress.workers == run.most, "all workers were back")
    trap = Trap(run.folder)
    trap.set(name, luck.randrange(run.most), f"fakecuda:{fault}")
    run.pace.allow(run.pace.progress.step + 50)
    victim = run.wait_until(trap.sprung, name)
    if fault != "cut_link":
        with contextlib.suppress(psutil.NoSuchProcess):
            _end(run, [psutil.Process(victim)], 0)
    return f"pid {victim}, {name}"


def cut_mlflow(run, luck):
    """The server stays away until the next fault has struck too."""
    run.server.await_answer()
    run.server.kill()
    time.sleep(luck.uniform(1, 3))
    return "server killed"


def _one(found, luck):
    return found[int(luck.random() * len(found))]


OUTAGE = "MLflow outage"
OF_DEVICES = {
    "kernel hangs": partial(fail_device, "hang_kernel"),
    "link hangs": partial(fail_device, "cut_link"),
    "device breaks": partial(fail_device, "break_device"),
}
OF_RAY_DATA = {"data coordinator killed": partial(signal_actor, "DataCoordinator", SIGKILL)}
KINDS = {
    "worker killed": partial(signal_actor, SEATED, SIGKILL),
    "all workers killed": kill_workers,
    "worker frozen": freeze_worker,
    "SIGTERM to a worker": partial(signal_actor, SEATED, SIGTERM),
    "coordinator killed": partial(signal_actor, "StepCoordinator", SIGKILL),
    "metrics actor killed": partial(signal_actor, "MetricsActor", SIGKILL),
    "driver killed": partial(signal_driver, os.kill, SIGKILL),
    "SIGTERM to the driver": partial(signal_driver, os.kill, SIGTERM),
    "SIGINT to the driver": partial(signal_driver, os.kill, SIGINT),
    "SIGTERM to its group": partial(signal_driver, os.killpg, SIGTERM),
    "SIGINT to its group": partial(signal_driver, os.killpg, SIGINT),
    OUTAGE: cut_mlflow,
    "a hook raises": raise_in_a_hook,
    **{f"worker ended {name}": partial(strike_at, name) for name in POINTS},
    **OF_RAY_DATA,
    **(OF_DEVICES if "FAKECUDA" in os.environ else {}),
}
# What can go wrong with these depends most on the moment that they hit, so they come oftener.
FREQUENT = ["worker killed"] * 3 + ["coordinator killed", "metrics actor killed", "driver killed"]
FREQUENT += [*OF_DEVICES, *[*OF_RAY_DATA] * 8]
