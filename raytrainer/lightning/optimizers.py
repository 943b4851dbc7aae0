"""Calls a module's `configure_optimizers`, and steps its schedulers when Lightning would."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from raytrainer.errors import ConfigError
from raytrainer.lightning.support import lightning_import, unsupported


class Schedulers:
    """Keeps the schedulers that a module has built for the optimizers in use.

    The engine builds the optimizers anew when it loads a state, and also for trials. So the
    schedulers are chosen, and their saved states loaded, only once the live optimizers are known.

    Attributes:
        configs: Lightning's `LRSchedulerConfig` of each live scheduler.
        count: The number of schedulers that the module has last built.
    """

    def __init__(self) -> None:
        self.configs: list[Any] = []
        self.count = 0
        self._built: list[Any] = []
        self._optimizers: Sequence[Optimizer] = ()
        self._saved: list[dict[str, Any]] | None = None

    def configure(self, module: Any) -> list[Optimizer]:
        """Return the module's new optimizers. Lightning reads and checks the method's result."""
        lightning = lightning_import(module, "core.optimizer")
        if (result := module.configure_optimizers()) is None:
            raise unsupported(module, ".configure_optimizers returns None", "Return an optimizer.")
        try:
            optimizers, schedulers, monitor = lightning._configure_optimizers(result)
            if module.automatic_optimization:
                configs = lightning._configure_schedulers_automatic_opt(schedulers, monitor)
            else:
                configs = lightning._configure_schedulers_manual_opt(schedulers)
            lightning._validate_multiple_optimizers_support(optimizers, module)
            lightning._validate_optimizers_attached(optimizers, configs)
            lightning._validate_scheduler_api(configs, module)
        except Exception as error:
            raise ConfigError(f"{type(module).__name__}.configure_optimizers: {error}") from error
        self._built += configs
        self.count = len(configs)
        return list(optimizers)

    def use(self, optimizers: Sequence[Optimizer]) -> None:
        """Choose the schedulers of the live `optimizers`, and load any saved state into them."""
        if self._built:
            built = [c for c in self._built if c.scheduler.optimizer in optimizers]
            if built or list(optimizers) != list(self._optimizers):
                self.configs = built
            self._built, self._optimizers = [], optimizers
        if self._saved is not None:
            saved, self._saved = self._saved, None
            for config, state in zip(self.configs, saved, strict=False):
                config.scheduler.load_state_dict(state)

    def step(
        self,
        interval: str,
        count: int,
        step_one: Callable[[Any, float | None], Any],
        metrics: Mapping[str, float] | None = None,
    ) -> None:
        """Step the schedulers that are due after `count` batches of an epoch, or `count` epochs.

        With `metrics`, those are the schedulers that monitor one. Without, they are the others.
        """
        for config in self.configs:
            is_due = config.interval == interval and count % config.frequency == 0
            if not is_due or config.reduce_on_plateau != (metrics is not None):
                continue
            if metrics is None or config.monitor in metrics:
                step_one(config.scheduler, None if metrics is None else metrics[config.monitor])
            elif config.strict:
                raise ConfigError(
                    f"A scheduler monitors {config.monitor!r}, which the module has not logged. "
                    f"It has logged: {', '.join(sorted(metrics)) or 'nothing'}."
                )

    def state_dict(self) -> list[dict[str, Any]]:
        """Return each scheduler's state."""
        if self._saved is not None:
            return self._saved
        return [config.scheduler.state_dict() for config in self.configs]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Keep the schedulers' saved states for the next call of `use`."""
        self._saved = states
