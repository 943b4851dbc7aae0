"""Injects a fault inside a worker, at one of the named points of `points.py`."""

import os
import time
from functools import partialmethod
from pkgutil import resolve_name
from signal import SIGKILL

import raytrainer as rt
from faults.points import Trap

_SLOW_WRITE_SECONDS = 0.1  # Lets training get several steps ahead of the lost checkpoint.


def fail_link_and_die():
    """Make the simulated NCCL report an error, and kill this worker once it aborts."""
    import fakecuda

    fakecuda.before_abort.append(lambda _: os.kill(os.getpid(), SIGKILL))
    fakecuda.fail_link()


class InjectionCallback(rt.Callback):
    """Checks in each hook for a trap that is set for this worker, and injects its fault."""

    def __init__(self, folder):
        self._trap = Trap(folder)

    def _check_trap(self, hook, context):
        """Inject the fault of a matching trap, at once or on the next call of its method."""
        if (request := self._trap.take(hook, context.rank)) is None:
            return
        point, signal = request
        if point.call is None:
            self._inject(signal)
            return
        path, _, method = point.call.rpartition(".")
        owner = resolve_name(path)
        original = getattr(owner, method)

        def inject_then_call(*arguments, **options):
            setattr(owner, method, original)
            time.sleep(_SLOW_WRITE_SECONDS * point.first_only)
            self._inject(signal)
            return original(*arguments, **options)

        setattr(owner, method, inject_then_call)

    def _inject(self, signal):
        """Send this process `signal`, call the function that it names, or raise if it is None."""
        self._trap.spring()
        if signal is None:
            raise RuntimeError("An injected error")
        if isinstance(signal, str):
            resolve_name(signal)()
        else:
            os.kill(os.getpid(), signal)

    on_start = partialmethod(_check_trap, "on_start")
    on_step_end = partialmethod(_check_trap, "on_step_end")
    on_validation_end = partialmethod(_check_trap, "on_validation_end")
    on_epoch_end = partialmethod(_check_trap, "on_epoch_end")
