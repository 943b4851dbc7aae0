"""Calls the validation hooks of a learner's callbacks around each data set of `evaluate`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from raytrainer.data.loader import StepLoader
from raytrainer.metrics.accumulator import ComputedMetrics
from raytrainer.model.build import preserving_modes
from raytrainer.redaction import redact_name
from raytrainer.train.callbacks import HookOutcome
from raytrainer.train.context import Callback, UserRequests
from raytrainer.train.evaluation import Evaluator
from raytrainer.utils.seeding import reseed


class EvaluationHooks:
    """Evaluates a data set between the callbacks' `on_validation_start` and `on_validation_end`.

    Attributes:
        has_collected: A step function has called `Context.collect`.
    """

    def __init__(self, callbacks: Sequence[Callback], seed: int, requests: UserRequests) -> None:
        self._callbacks, self._seed, self._requests = callbacks, seed, requests
        self._initial_states: list[Any] | None = None
        self.has_collected = False

    def restart(self) -> None:
        """Undo the callbacks' changes from an earlier attempt, which other workers have made."""
        if self._initial_states is None:
            self._initial_states = copy.deepcopy([c.state_dict() for c in self._callbacks])
        else:
            for callback, state in zip(self._callbacks, self._initial_states, strict=True):
                callback.load_state_dict(copy.deepcopy(state))

    def measure(self, evaluator: Evaluator, loader: StepLoader) -> ComputedMetrics | None:
        """Return a set's metrics and what the hooks have logged, or None if interrupted.

        This is a collective.
        """
        evaluator.collected.clear()
        if not self._callbacks:
            return evaluator.measure(loader)
        context = evaluator.context
        context.split = loader.name
        with preserving_modes(context.model):
            context.model.eval()
            in_eval_mode = [module for module in context.model.modules() if not module.training]
            values = self._call(evaluator, "on_validation_start")
            evaluator.in_train_mode = [module for module in in_eval_mode if module.training]
            if (computed := evaluator.measure(loader)) is None:
                return None
            self.has_collected |= bool(evaluator.collected)
            context.collected = evaluator.collected.by_batch(context.device, {})
            values |= self._call(evaluator, "on_validation_end")
            context.collected = []
        named = {f"{loader.name}/{name}": value for name, value in values.items()}
        return computed._replace(values=computed.values | named)

    def _call(self, evaluator: Evaluator, hook: str) -> dict[str, float]:
        """Call a hook on every rank, and return the mean of each number that it has logged."""
        context, error_sync = evaluator.context, evaluator.error_sync
        reseed(self._seed, hook, 0, device=context.device)
        self._requests.take_logged()
        notes: list[tuple[str, float]] = []
        with error_sync.capturing(f"in {hook}"), evaluator.layout.unsharded():
            for callback in self._callbacks:
                getattr(callback, hook)(context)
            notes = [(name, float(value)) for name, value in self._requests.take_logged()]
        outcome = error_sync.all_reduce_or_raise(
            HookOutcome.of_rank(notes=notes), HookOutcome.merge
        )
        return outcome.mean_values(redact_name)
