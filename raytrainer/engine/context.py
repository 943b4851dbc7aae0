"""What a step or a callback can see and do."""

from __future__ import annotations

import contextlib
import contextvars
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raytrainer import checks, limits
from raytrainer.control import interrupter
from raytrainer.control.coordinator import Stop
from raytrainer.control.monitor import Row
from raytrainer.engine.failure import Failure
from raytrainer.errors import ConfigError
from raytrainer.metrics.events import TextLogged
from raytrainer.metrics.tally import check_name

if TYPE_CHECKING:
    from raytrainer.metrics.outbox import Outbox


class Context:
    """
    Attributes:
        epoch: The epoch in progress, from 1.
        step: The step in progress, from 1; in a validation, the last one done.
        optimizer: The optimizer, or the list of them.
        history: The run's history so far. Do not change it.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device, outbox: Outbox) -> None:
        self.rank, self.world_size = 0, 1
        self.epoch, self.step = 1, 0
        self.model, self.device = model, device
        self.optimizer: Any = None
        self.history: list[Row] = []
        self._outbox = outbox
        self._logged: list[tuple[str, Any]] = []
        self._stop: Stop | None = None
        self._failure: Failure | None = None
        self._error: BaseException | None = None

    def log(self, name: str, value: Any) -> None:
        """Add a number to the split's weighted mean of that name, or keep a text."""
        check_name(name)
        if isinstance(value, str):
            if len(value) > limits.TEXT_LENGTH:
                raise ConfigError(
                    f"The text logged as {name!r} has {len(value):,} characters, more than "
                    f"{limits.TEXT_LENGTH:,}. Log a part of it, or write it to a file."
                )
            self._outbox.put(TextLogged(name=name, text=value, step=self.step, rank=self.rank))
        elif isinstance(value, torch.Tensor) and value.numel() == 1:
            self._logged.append((name, value.item() if value.is_cpu else value.detach().clone()))
        elif isinstance(value, numbers.Real | np.bool_):
            self._logged.append((name, float(value)))
        else:
            checks.refuse(f"the value logged as {name!r}", value, "log one number or a string")

    def stop(self, reason: str = "stopped") -> None:
        """End the run, on all workers, after the step in progress."""
        self._stop = self._stop or Stop("interrupted", str(reason)[: limits.TEXT_LENGTH])

    def _take_logged(self) -> list[tuple[str, Any]]:
        logged, self._logged = self._logged, []
        return logged

    def _fail(self, error: BaseException, rank: int | None = None) -> None:
        """Keep an error until the next vote or meeting, where all workers learn of it."""
        if self._failure is None:
            self._error = error
            self._failure = Failure.of(error, self.rank if rank is None else rank, self.step)


class Callback:
    """Runs on every worker. Worker 0's `state_dict` is saved with the run."""

    def on_start(self, context: Context) -> None:
        """Before this worker's first step, and after any saved state was loaded."""

    def on_step_end(self, context: Context) -> None:
        """After the update, with the step's gradients still in place."""

    def on_validation_end(self, context: Context) -> None:
        """`context.history[-1]` has the validation's metrics."""

    def on_epoch_end(self, context: Context) -> None:
        """After the epoch's validation, and before it is saved."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` returned."""


_current: contextvars.ContextVar[Context | None] = contextvars.ContextVar("context", default=None)
_active: list[Context] = []  # For threads that we did not start, such as autograd's on a GPU.


def context() -> Context:
    """The context of the step or callback that calls this."""
    if found := _current.get() or (_active[-1] if _active else None):
        return found
    raise ConfigError("context() works only inside a step, a callback or a loop of a running fit")


@contextlib.contextmanager
def entered(current: Context) -> Iterator[None]:
    token = _current.set(current)
    _active.append(current)
    try:
        yield
    finally:
        _active.remove(current)
        _current.reset(token)


def _interrupt(reason: str, error: BaseException | None) -> None:
    if error is None:
        context().stop(reason)
    else:
        context()._fail(error)


interrupter.on_worker.append(_interrupt)
