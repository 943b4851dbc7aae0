"""Simulates several processes on threads of this one, of which only one runs at a time.

A simulated process runs until it waits, and the next that can go on then takes its turn. At each
switch, the state that a real process has to itself is swapped: the global random generators, the
standard streams, the log handlers and raytrainer's module-level variables. So a run is repeatable,
and a deadlock can be told from slowness. The threads that a process starts run freely.
"""

import contextlib
import functools
import logging
import math
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from unittest import mock

import numpy as np
import psutil
import torch
from torch import nn

import raytrainer.runtime.worker  # noqa: F401 - its modules' variables are swapped.
from raytrainer.utils.process_lock import TORCH_LOCK

_IDLE_SECONDS = 0.001  # Between two looks at the conditions while no process can run.
_TURN_SECONDS = 120.0  # A process that keeps its turn for this long is taken to hang.
_END_SECONDS = 10.0  # For a process to give up its turn once the simulation is over.
_sleep, _kill, _exit, _start_thread = time.sleep, os.kill, os._exit, threading.Thread.start


class Killed(BaseException):
    """Unwinds a thread of a simulated process that is dead."""


class SimulationError(AssertionError):
    """The simulated processes are deadlocked, or have done what only real processes can."""


def current_process():
    """Return the simulated process that this thread belongs to, or None outside a simulation."""
    process = getattr(threading.current_thread(), "simulated_process", None)
    return process if process and process.scheduler.pid == os.getpid() else None


class SimulatedProcess:
    """A main thread that takes turns with the others, and the state that it has to itself."""

    def __init__(self, scheduler, name):
        self.scheduler, self.name = scheduler, name
        self.thread = threading.current_thread()
        self.is_dead = False
        self.got_sigterm = False
        self.on_death = []  # Callables that do what the kernel would, such as closing sockets.
        self.state = None  # Its process-wide state, while another process runs.
        self.condition, self.deadline = lambda: True, math.inf
        self.turn = threading.Lock()  # Released to let it run.
        self.turn.acquire()
        self.awaits_turn = False

    @property
    def can_run(self):
        if self.is_dead:
            return self.scheduler.is_ending and self.condition is _unwinding
        return self.condition() or time.monotonic() >= self.deadline

    @property
    def is_blocked(self):
        """Whether only another process can make this one go on."""
        return self.deadline == math.inf and not self.can_run

    def wait(self, condition, seconds=math.inf):
        """Let the others run until `condition()` holds or the time is up. Return whether it holds.

        Any thread may evaluate the condition. The others get a turn even if it holds already.
        """
        if threading.current_thread() is not self.thread:
            raise SimulationError(f"A background thread of {self.name} waits for another process")
        self.scheduler.switch(self, condition, seconds)
        if self.is_dead:
            raise Killed
        return condition()

    def kill(self):
        """End the process, from any thread. Its threads stop at their next `stop_if_dead`."""
        self.is_dead = True
        while self.on_death:
            self.on_death.pop()()

    def stop_if_dead(self):
        """Never return if the process is dead.

        The main thread stands still until the simulation ends, so its `finally` blocks have no
        effect on the others. A background thread unwinds, since the main thread may be joining it.
        """
        if self.is_dead:
            if threading.current_thread() is self.thread and not self.scheduler.is_ending:
                self.wait(lambda: False)
            raise Killed

    def patch(self, owner, name, replacement):
        """Replace a function or method for this process alone, until the simulation ends."""
        original = getattr(owner, name)

        def dispatch(*args, **kwargs):
            return (replacement if current_process() is self else original)(*args, **kwargs)

        self.scheduler.undo.enter_context(mock.patch.object(owner, name, dispatch))

    def stack(self):
        """Return the innermost frames of the main thread as text, without the scheduler's."""
        frames = traceback.extract_stack(sys._current_frames()[self.thread.ident])
        shown = [frame for frame in frames if frame.filename != __file__][-8:]
        return f"{self.name}:\n{''.join(traceback.format_list(shown))}"


class Scheduler:
    """Runs simulated processes in turn while it is entered. The entering thread is the `driver`.

    In a spawned process, `time.sleep` lets the others run, and `os._exit` or a signal to its own
    pid reaches only that process.
    """

    def __init__(self):
        self.pid = os.getpid()
        self.is_ending = False
        self.undo = contextlib.ExitStack()
        self.driver = self._running = SimulatedProcess(self, "driver")
        self._processes = [self.driver]
        self._error = None
        self._turn_began = time.monotonic()
        self._is_abandoned = False  # The driver has left a process behind that hangs.

    def __enter__(self):
        for owner, name, replacement in (
            (time, "sleep", _sleep_in_turn),
            (os, "kill", _kill_simulated),
            (os, "_exit", _exit_simulated),
            (threading.Thread, "start", _start_owned_thread),
        ):
            self.undo.enter_context(mock.patch.object(owner, name, replacement))
        self.undo.enter_context(unlocked_cached_properties())
        if sys.platform == "linux":
            self.undo.enter_context(_on_one_core())
        return self

    def __exit__(self, *error):
        with self.undo:
            for process in self._processes[1:]:
                process.kill()
            if self.driver.awaits_turn:  # An error, such as a timeout, has ended its wait.
                self.driver.condition = lambda: True
                if not self.driver.turn.acquire(timeout=_END_SECONDS):
                    self._is_abandoned = True
                    _load_state(self.driver.state)
                    return
            self.is_ending = True
            for process in self._processes[1:]:
                process.condition = _unwinding
                self.switch(self.driver, lambda p=process: p not in self._processes, math.inf)

    def spawn(self, name, main):
        """Start a process that calls `main()` at its first turn. The driver raises its errors."""
        process = SimulatedProcess(self, name)
        process.state = _new_state()

        def run():
            process.turn.acquire()
            try:
                process.stop_if_dead()
                main()
            except Killed:
                pass
            except BaseException as error:
                self.fail(error)
            finally:
                successor = self._next_after(process, leaving=True)
                self._processes.remove(process)
                self._hand_over(process, successor)

        process.thread = threading.Thread(target=run, name=name, daemon=True)
        process.thread.simulated_process = process
        self._processes.append(process)
        _start_thread(process.thread)
        return process

    def fail(self, error):
        """Have the driver raise `error`. The code under test cannot catch it on the way."""
        self._error = self._error or error

    def wait(self, condition, seconds=math.inf):
        """On the driver, run the others until `condition()` holds or the time is up."""
        self.driver.wait(lambda: self._error is not None or condition(), seconds)
        if self._error is not None:
            raise self._error
        return condition()

    def switch(self, process, condition, seconds):
        """Give up the turn of `process`, and return at its next one."""
        if process.is_dead and self.is_ending:
            return
        process.condition, process.deadline = condition, time.monotonic() + seconds
        if (successor := self._next_after(process)) is not process:
            process.awaits_turn = True
            self._hand_over(process, successor)
            self._await_turn(process)
            process.awaits_turn = False

    def _await_turn(self, process):
        while not process.turn.acquire(timeout=_TURN_SECONDS if process is self.driver else -1):
            if time.monotonic() - self._turn_began >= _TURN_SECONDS:
                raise SimulationError(
                    "A process does not give up its turn. It can wait for another only in a "
                    f"collective or in time.sleep.\n\n{self._running.stack()}"
                )

    def _next_after(self, process, leaving=False):
        if leaving and self.is_ending:
            return self.driver
        index = self._processes.index(process)
        order = self._processes[index + 1 :] + self._processes[: index + (not leaving)]
        while True:
            for candidate in order:
                if candidate.can_run:
                    return candidate
            _sleep(_IDLE_SECONDS)

    def _hand_over(self, process, successor):
        if self._is_abandoned:
            return
        process.state = _save_state()
        _load_state(successor.state)
        self._running, self._turn_began = successor, time.monotonic()
        successor.turn.release()


@contextlib.contextmanager
def _on_one_core():
    """Keep this thread, and those that it starts, on its core, where none preempts its waker.

    A turn that passes to another core must wait there for whatever else the machine is running.
    """
    cores, policy = os.sched_getaffinity(0), os.sched_getscheduler(0)
    os.sched_setaffinity(0, {psutil.Process().cpu_num()})
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, policy, os.sched_param(0))
        os.sched_setaffinity(0, cores)


def unlocked_cached_properties():
    """Return a patch that takes the lock out of `cached_property`, as Python 3.12 does.

    All instances share that lock, so two ranks could not be inside one property's collective.
    """

    def get(descriptor, instance, owner=None):
        if instance is None:
            return descriptor
        if descriptor.attrname not in vars(instance):
            vars(instance)[descriptor.attrname] = descriptor.func(instance)
        return vars(instance)[descriptor.attrname]

    return mock.patch.object(functools.cached_property, "__get__", get)


def deadlock(processes):
    """Return the error that says where each of the blocked `processes` waits."""
    stacks = "\n".join(process.stack() for process in processes)
    return SimulationError(f"Deadlock: each process waits for another.\n\n{stacks}")


def refuse(message):
    """Fail the simulation with `message`, and end the calling process."""
    process = current_process()
    process.scheduler.fail(SimulationError(f"{message}\n\n{process.stack()}"))
    process.kill()
    process.stop_if_dead()


def _unwinding():
    """The condition that marks the dead process whose turn it is to unwind."""
    return True


def _sleep_in_turn(seconds):
    process = current_process()
    # raytrainer's own sleeps may hold a lock of the recorder, which all processes share here.
    is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("raytrainer.")
    if process is None or process.thread is not threading.current_thread() or is_ours:
        _sleep(seconds)
    else:
        process.wait(lambda: False, seconds)


def _kill_simulated(pid, number):
    process = current_process()
    if process is None or pid != os.getpid() or number == 0:
        _kill(pid, number)
    elif number == signal.SIGTERM:
        process.got_sigterm = True
    elif number == signal.SIGKILL:
        process.kill()
        process.stop_if_dead()
    else:
        refuse(f"{signal.Signals(number).name} needs real processes: test it in tests/integration")


def _exit_simulated(status):
    if current_process() is None:
        _exit(status)
    _kill_simulated(os.getpid(), signal.SIGKILL)


def _start_owned_thread(thread):
    if process := current_process():
        thread.simulated_process, run = process, thread.run

        def run_until_killed():
            del thread.run  # It refers to the thread, which would wait for the garbage collector.
            with contextlib.suppress(Killed):
                run()

        thread.run = run_until_killed
    _start_thread(thread)


@functools.cache
def _variables():
    """Return (owner, name, function that gives a new process's value) for each swapped attribute.

    raytrainer's are its private module-level containers that have a type annotation.
    """
    containers = (list, set, dict, weakref.WeakValueDictionary)
    ours = [
        (module, name, type(value))
        for path, module in list(sys.modules.items())
        if path.startswith("raytrainer.")
        for name in vars(module).get("__annotations__", ())
        if name.startswith("_") and name.islower()
        if type(value := vars(module).get(name)) in containers
    ]
    sync_forward = nn.SyncBatchNorm.forward
    return [
        *ours,
        *((TORCH_LOCK, name, type(value)) for name, value in vars(TORCH_LOCK).items()),
        (sys, "stdout", lambda: sys.stdout),
        (sys, "stderr", lambda: sys.stderr),
        (warnings, "showwarning", lambda: warnings.showwarning),
        (warnings, "filters", lambda: list(warnings.filters)),
        (logging.root, "handlers", list),
        (nn.SyncBatchNorm, "forward", lambda: sync_forward),
        (nn.parallel.DistributedDataParallel, "_active_ddp_module", lambda: None),
    ]


def _new_state():
    """Return the state of a new process, whose generators nobody has seeded."""
    generator = torch.Generator()
    seed = generator.seed()
    return (
        [new() for _, _, new in _variables()],
        generator.get_state(),
        random.Random(seed).getstate(),
        np.random.MT19937(seed),
    )


def _save_state():
    return (
        [getattr(owner, name) for owner, name, _ in _variables()],
        torch.default_generator.get_state(),
        random.getstate(),
        np.random.get_bit_generator(),  # Copying its state would take longer than all the rest.
    )


def _load_state(state):
    values, torch_state, python_state, numpy_generator = state
    for (owner, name, _), value in zip(_variables(), values, strict=True):
        if getattr(owner, name) is not value:
            setattr(owner, name, value)
    torch.default_generator.set_state(torch_state)
    random.setstate(python_state)
    np.random.set_bit_generator(numpy_generator)
