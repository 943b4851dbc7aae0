"""What a step or a callback can see and do."""

from __future__ import annotations

import contextlib
import contextvars
import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raytrainer.control import signals
from raytrainer.control.coordinator import StopRequest
from raytrainer.control.early_stopping import Row
from raytrainer.errors import ConfigError
from raytrainer.media import Histogram, Image, to_media_event
from raytrainer.metrics.accumulator import check_metric_name
from raytrainer.model.build import keeping_modes
from raytrainer.redaction import redact_name
from raytrainer.tracking.events import TextLogged
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import defer_scalar
from raytrainer.utils.pytree import copy_batch

if TYPE_CHECKING:
    from raytrainer.tracking.event_buffer import EventBuffer


class UserRequests:
    """What the user's code has logged or asked for, until the training takes it."""

    def __init__(self) -> None:
        self.logged: list[tuple[str, Any]] = []
        self.has_media = False  # A text or a picture was logged outside the train split.
        self.stop: StopRequest | None = None
        self.error: BaseException | None = None  # One that came from aside, and was not raised.

    def take_logged(self) -> list[tuple[str, Any]]:
        logged, self.logged = self.logged, []
        return logged

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error


class Context:
    """
    Attributes:
        epoch: The epoch in progress, from 1.
        step: The step in progress, from 1; in a validation, the last one done.
        batch_index: The batch's index within its epoch or validation pass, from 0. In
            `on_step_end`, that of the step's last batch.
        state: This worker's own dict, which is saved and restored with the run. It may hold
            tensors, arrays, numbers and strings, in lists, tuples, sets and dicts.
        split: The data in use: `"train"`, `"valid"`, or a set's own name.
        frozen: The learner's frozen modules, by name.
        optimizer: The optimizer, or the list of them.
        history: The run's history so far. Do not change it.
        loss: In `on_step_end`, the step's over all workers. So are `grad_norm` and `skipped`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        inbox: UserRequests,
        outbox: EventBuffer,
        average: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self.split = "train"
        self.frozen: dict[str, Any] = {}
        self.rank, self.world_size = 0, 1
        self.epoch, self.step = 1, 0
        self.batch_index = 0
        self.state: dict[Any, Any] = {}
        self.model, self.device = model, device
        self.optimizer: Any = None
        self.history: list[Row] = []
        self.loss, self.grad_norm, self.skipped = math.nan, math.nan, False
        self._inbox, self._outbox, self._average = inbox, outbox, average
        self._is_muted = False
        self._media_step, self._media_names = 0, set[str]()

    def log(self, name: str, value: Any) -> None:
        """Add a number to the split's weighted mean of that name, or keep a text or a picture."""
        check_metric_name(name)
        if self._is_muted and isinstance(value, str | Image | Histogram):
            return
        if isinstance(value, str | Image | Histogram):
            self._count_media_name(name)
            self._inbox.has_media |= self.split != "train"
        if isinstance(value, str):
            if len(value) > validation.TEXT_LENGTH:
                raise ConfigError(
                    f"The text logged as {name!r} has {len(value):,} characters, more than "
                    f"{validation.TEXT_LENGTH:,}. Log a part of it, or write it to a file."
                )
            name = redact_name(name)
            self._outbox.put(TextLogged(name=name, text=value, step=self.step, rank=self.rank))
        elif isinstance(value, Image | Histogram):
            self._outbox.log_media(to_media_event(value, redact_name(name), self.step))
        elif isinstance(value, torch.Tensor) and value.numel() == 1:
            self._inbox.logged.append((name, defer_scalar(value)))
        elif isinstance(value, numbers.Real | np.bool_):
            self._inbox.logged.append((name, float(value)))
        else:
            fix = "log one number or a string, an rt.Image or an rt.Histogram"
            validation.refuse(f"the value logged as {name!r}", value, fix)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile the model has the EMA's weights, and is in eval mode."""
        with keeping_modes(self.model), self._average():
            self.model.eval()
            yield

    def stop(self, reason: str = "stopped") -> None:
        """End the run, on all workers, after the step in progress."""
        stop = StopRequest("interrupted", str(reason)[: validation.TEXT_LENGTH])
        self._inbox.stop = self._inbox.stop or stop

    def _count_media_name(self, name: str) -> None:
        if self._media_step != self.step:
            self._media_step, self._media_names = self.step, set()
        self._media_names.add(name)
        if len(self._media_names) > validation.METRIC_NAMES:
            raise ConfigError(
                f"{name!r} is one more than {validation.METRIC_NAMES:,} names of texts and pictures "
                "in one step. Log a few of them, or write them to a file."
            )

    @contextlib.contextmanager
    def _muted(self) -> Iterator[None]:
        """Take back a request to stop and all changes to `state`, and send no text or picture."""
        kept = self.state, self.batch_index, self._inbox.stop, self._is_muted
        self.state, self._is_muted = copy_batch(self.state), True
        try:
            yield
        finally:
            self.state, self.batch_index, self._inbox.stop, self._is_muted = kept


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
        context()._inbox.fail(error)


signals.worker_stop_handlers.append(_interrupt)
