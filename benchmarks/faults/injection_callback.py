"""The callback through which a worker walks into a trap."""

import os
import time
from functools import partialmethod
from pkgutil import resolve_name

import raytrainer as rt
from faults.points import Trap

_SLOW_WRITE_SECONDS = 0.1  # So that the others are steps ahead of the checkpoint that is lost.


class Ambush(rt.Callback):
    def __init__(self, folder):
        self._trap = Trap(folder)

    def _look(self, hook, context):
        if (order := self._trap.take(hook, context.rank)) is None:
            return
        point, signal = order
        if point.call is None:
            self._strike(signal)
            return
        path, _, method = point.call.rpartition(".")
        owner = resolve_name(path)
        original = getattr(owner, method)

        def struck(*arguments, **options):
            setattr(owner, method, original)
            time.sleep(_SLOW_WRITE_SECONDS * point.first_only)
            self._strike(signal)
            return original(*arguments, **options)

        setattr(owner, method, struck)

    def _strike(self, signal):
        self._trap.spring()
        if signal is None:
            raise RuntimeError("An injected error")
        if isinstance(signal, str):
            resolve_name(signal)()
        else:
            os.kill(os.getpid(), signal)

    on_start = partialmethod(_look, "on_start")
    on_step_end = partialmethod(_look, "on_step_end")
    on_validation_end = partialmethod(_look, "on_validation_end")
    on_epoch_end = partialmethod(_look, "on_epoch_end")
