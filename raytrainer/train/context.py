"""Defines `Context`, the view of a run that user code gets, and the `Callback` base class."""

from __future__ import annotations

import contextlib
import contextvars
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from raytrainer.control import signals
from raytrainer.control.coordinator import StopRequest
from raytrainer.control.early_stopping import Row
from raytrainer.errors import ConfigError
from raytrainer.media import Histogram, Image, to_media_event
from raytrainer.metrics.accumulator import NUMBER_PREFIX, check_metric_name
from raytrainer.model.build import preserving_modes
from raytrainer.redaction import redact_name
from raytrainer.state.collection import Collected, PendingValue
from raytrainer.tracking.events import TextLogged
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import defer_scalar
from raytrainer.utils.pytree import copy_batch

if TYPE_CHECKING:
    from raytrainer.tracking.event_buffer import EventBuffer


class UserRequests:
    """Holds the numbers and the stop request that user code has passed to `Context`.

    They wait here until the training loop takes them.
    """

    def __init__(self) -> None:
        self.logged: list[tuple[str, Any]] = []
        self.collected: PendingValue | None = None  # That of the step function's last call.
        self.in_step = False  # A step function is running.
        self.has_media = False  # A text or a picture was logged outside the train split.
        self.stop: StopRequest | None = None
        self.error: BaseException | None = None  # It was reported by a signal handler, not raised.

    def take_logged(self) -> list[tuple[str, Any]]:
        """Return the numbers that were logged since the last call, and forget them."""
        logged, self.logged = self.logged, []
        return logged

    def fail(self, error: BaseException) -> None:
        """Record an error from outside the training loop, for all ranks to raise together.

        It comes from `Interrupter.fail`, or from the death of a `DataLoader` subprocess. Only the
        first such error is kept.
        """
        self.error = self.error or error


class Context:
    """Gives a step function, a callback or data code access to the running training on one worker.

    Hooks receive it as an argument. Elsewhere, call `rt.context()`.

    Attributes:
        model: The model on this worker.
        device: The device that this worker computes on.
        rank: This worker's number, from 0.
        world_size: The number of workers.
        epoch: The epoch in progress, from 1.
        step: The step in progress, from 1; in a validation, the last one done.
        batch_index: The batch's index within its epoch or validation pass, from 0. In
            `on_step_end`, that of the step's last batch.
        state: This worker's own dict, which is saved and restored with the run. It may hold
            tensors, arrays, numbers and strings, in lists, tuples, sets and dicts.
        split: The data in use: `"train"`, `"valid"`, or a set's own name.
        phase: The name of the `Phase` whose step function or update is running, or `None`.
        frozen: The learner's frozen modules, by name.
        optimizer: The optimizer, or the list of them.
        history: The run's history so far. Do not change it.
        loss: In `on_step_end`, the step's loss over all workers. In `on_before_update`, the
            update's.
        grad_norm: In `on_step_end`, the norm of the step's gradient over all workers. In
            `on_before_update`, the norm before any callback has changed the gradient.
        skipped: In `on_step_end`, whether an update of the step was skipped.
        collected: In `on_step_end` and `on_validation_end`, a `Collected` for each batch whose step
            function has called `collect`, in the data's order. In `on_before_update`, those of
            that update.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        user_requests: UserRequests,
        event_buffer: EventBuffer,
        average: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self.split = "train"
        self.phase: str | None = None
        self._frozen: dict[str, Any] = {}
        self.rank, self.world_size = 0, 1
        self.epoch, self.step = 1, 0
        self.batch_index = 0
        self.state: dict[Any, Any] = {}
        self._model, self.device = model, device
        self.optimizer: Any = None
        self.history: list[Row] = []
        self.loss, self.grad_norm, self.skipped = math.nan, math.nan, False
        self.collected: list[Collected] = []
        self._user_requests = user_requests
        self._event_buffer = event_buffer
        self._average = average
        self._is_trial = False
        self._media_step, self._media_names = 0, set[str]()
        # While data code runs, this is told which modules it asks for, or "" for `context()`.
        self._observer: Callable[[str], None] | None = None

    @property
    def model(self) -> torch.nn.Module:
        """The model on this worker. A `DataLoader`'s worker process cannot use it."""
        if get_worker_info() is not None:
            raise _loader_process_error("context().model")
        self._report_use("model")
        return self._model

    @property
    def is_trial(self) -> bool:
        """Whether the step function is only being tried out, so that its results are dropped.

        A step function that keeps records outside the model and `state` should then keep none.
        """
        return self._is_trial

    @property
    def frozen(self) -> dict[str, Any]:
        """The learner's frozen modules, by name."""
        self._report_use("frozen")
        return self._frozen

    @frozen.setter
    def frozen(self, modules: dict[str, Any]) -> None:
        self._frozen = modules

    def log(self, name: str, value: Any) -> None:
        """Log a number, a text, an image or a histogram under a name.

        Args:
            name: The metric's name, without the split.
            value: A number or a tensor of one element, which is added to the split's weighted
                mean of that name. A string, an `rt.Image` or an `rt.Histogram` is kept as it is.

        Raises:
            ConfigError: The name or the value cannot be logged.
        """
        check_metric_name(name)
        if self._is_trial and isinstance(value, str | Image | Histogram):
            return
        if isinstance(value, str | Image | Histogram):
            self._count_media_name(name)
            self._user_requests.has_media |= self.split != "train"
        if isinstance(value, str):
            if len(value) > validation.TEXT_LENGTH:
                raise ConfigError(
                    f"The text logged as {name!r} has {len(value):,} characters, more than "
                    f"{validation.TEXT_LENGTH:,}. Log a part of it, or write it to a file."
                )
            name = redact_name(name)
            self._event_buffer.put(
                TextLogged(name=name, text=value, step=self.step, rank=self.rank)
            )
        elif isinstance(value, Image | Histogram):
            self._event_buffer.log_media(to_media_event(value, redact_name(name), self.step))
        elif isinstance(value, torch.Tensor) and value.numel() == 1:
            self._user_requests.logged.append((name, defer_scalar(value)))
        elif isinstance(value, numbers.Real | np.bool_):
            self._user_requests.logged.append((name, float(value)))
        else:
            fix = "log one number or a string, an rt.Image or an rt.Histogram"
            validation.refuse(f"the value logged as {name!r}", value, fix)

    def collect(self, value: Any, numbers: Mapping[str, Any] | None = None) -> None:
        """Pass a value from a step function to the next `on_step_end` or `on_validation_end`.

        Every worker's hook finds all workers' values in `collected`, each once, even if a
        microbatch has run several times. A step function may call this once.

        Args:
            value: Anything that `state` may hold. It is copied.
            numbers: Numbers or tensors of one element, by name. The hook also gets their values
                for the whole batch.

        Raises:
            ConfigError: The value cannot be stored, or this is not a step function's only call.
        """
        requests = self._user_requests
        if not requests.in_step or requests.collected is not None:
            raise ConfigError("Call context().collect in a step function, once, with all values.")
        scalars = {name: defer_scalar(number) for name, number in (numbers or {}).items()}
        requests.collected = PendingValue.of(None if self._is_trial else value, scalars)
        requests.logged += [(NUMBER_PREFIX + name, number) for name, number in scalars.items()]

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the model the EMA's weights and put it in eval mode inside a `with` block."""
        with preserving_modes(self.model), self._average():
            self.model.eval()
            yield

    def stop(self, reason: str = "stopped") -> None:
        """End the run, on all workers, after the step in progress.

        Args:
            reason: The text that is reported as the reason for the stop.
        """
        stop = StopRequest("interrupted", str(reason)[: validation.TEXT_LENGTH])
        self._user_requests.stop = self._user_requests.stop or stop

    def _report_use(self, attribute: str) -> None:
        """Tell the observer of the data code, if such code is running, what it has asked for."""
        if self._observer is not None:
            self._observer(attribute)

    def _count_media_name(self, name: str) -> None:
        """Raise a `ConfigError` if one step logs texts or pictures under too many distinct names.

        Each call adds `name` to the names that the current step has used.
        """
        if self._media_step != self.step:
            self._media_step, self._media_names = self.step, set()
        self._media_names.add(name)
        if len(self._media_names) > validation.METRIC_NAMES:
            raise ConfigError(
                f"{name!r} is one more than {validation.METRIC_NAMES:,} names of texts and "
                "pictures in one step. Log a few of them, or write them to a file."
            )

    @contextlib.contextmanager
    def _trial(self) -> Iterator[None]:
        """Keep a trial run of user code in a `with` block from leaving traces in this context.

        Logged texts and pictures are dropped. Stop requests and changes to `state` are undone on
        exit.
        """
        saved = self.state, self.batch_index, self._user_requests.stop, self._is_trial
        self.state, self._is_trial = copy_batch(self.state), True
        try:
            yield
        finally:
            self.state, self.batch_index, self._user_requests.stop, self._is_trial = saved


class Callback:
    """Runs your code at fixed points of a training. Subclass it, and override the hooks you need.

    Every worker calls every hook. Rank 0's `state_dict` is saved with the run.
    """

    def on_start(self, context: Context) -> None:
        """Override this to run code before a worker's first step, after any resume.

        Args:
            context: The run as this worker sees it.
        """

    def on_epoch_start(self, context: Context) -> None:
        """Override this to run code once for each epoch, before its data is drawn.

        It is not called again when a run resumes within the epoch.

        Args:
            context: The run as this worker sees it.
        """

    def on_before_update(self, context: Context) -> None:
        """Override this to read or change the gradients before each optimizer update.

        They are those of the whole batch, unscaled and not yet clipped. Every worker must change
        them in the same way.

        Args:
            context: The run as this worker sees it.
        """

    def on_step_end(self, context: Context) -> None:
        """Override this to run code after each step, while the gradients are still in place.

        Args:
            context: The run as this worker sees it.
        """

    def on_validation_start(self, context: Context) -> None:
        """Override this to run code before each validation, with the model in eval mode.

        Args:
            context: The run as this worker sees it.
        """

    def on_validation_end(self, context: Context) -> None:
        """Override this to run code after each validation. See `context.history[-1]`.

        Args:
            context: The run as this worker sees it.
        """

    def on_epoch_end(self, context: Context) -> None:
        """Override this to run code after each epoch's validation, before the epoch is saved.

        Args:
            context: The run as this worker sees it.
        """

    def on_end(self, context: Context) -> None:
        """Override this to run code when the run has completed or stopped early.

        The last checkpoint is saved afterward. An interrupted or failed run does not call it.

        Args:
            context: The run as this worker sees it.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save with the run's checkpoints. By default it is empty."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Override this to restore the callback from what `state_dict` returned.

        It is called on a resume, and to undo a hook call that has failed on some worker. By default
        it does nothing.

        Args:
            state: What `state_dict` returned.
        """


_current: contextvars.ContextVar[Context | None] = contextvars.ContextVar("context", default=None)
_active: list[Context] = []  # This serves other threads, such as autograd's on a GPU.


def context() -> Context:
    """Return the `Context` of the step function, callback, data code or loop that calls this.

    Raises:
        ConfigError: The caller is not inside a running step function, callback or loop.
    """
    if current := _current.get() or (_active[-1] if _active else None):
        current._report_use("")
        return current
    if get_worker_info() is not None:
        raise _loader_process_error("context()")
    raise ConfigError("context() works only inside a step, a callback or a loop of a running fit")


def _loader_process_error(what: str) -> ConfigError:
    """Return the error for data code that needs the training, but runs in a loader process."""
    return ConfigError(
        f"{what} cannot be used in a DataLoader's worker process, which loads ahead and does not "
        "see the updates. Set num_workers=0, or use the model in the step."
    )


@contextlib.contextmanager
def use_context(current: Context) -> Iterator[None]:
    """Make `context()` return `current` for the length of a `with` block."""
    token = _current.set(current)
    _active.append(current)
    try:
        yield
    finally:
        _active.remove(current)
        _current.reset(token)


def _interrupt(reason: str, error: BaseException | None) -> None:
    """Stop the run, because user code on this worker has called its `Interrupter`.

    With an `error`, as from `Interrupter.fail`, make the run fail with that error instead.
    """
    if error is None:
        context().stop(reason)
    else:
        context()._user_requests.fail(error)


signals.worker_stop_handlers.append(_interrupt)
