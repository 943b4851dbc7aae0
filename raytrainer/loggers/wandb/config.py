"""Defines the `WandB` logger's settings, without importing wandb."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names

_MAX_PROJECT_LENGTH = 128
_MAX_TAG_LENGTH = 64
_NOT_IN_PROJECT = "/\\#?%:"


@check_argument_names
@dataclass(frozen=True)
class WandB:
    """Logs a run to Weights & Biases. Pass it in the `Trainer`'s `loggers`.

    It catches up after outages, and needs the `wandb` package. The `WANDB_` variables of the
    script's environment apply.

    Attributes:
        project: The project's name. Defaults to `WANDB_PROJECT`, else to `"raytrainer"`.
        entity: The user or team that owns the project. Defaults to W&B's own choice.
        tags: Tags to set on the W&B run.
        every_steps: The interval, in steps, at which the `step/...` values are logged.

    Raises:
        ConfigError: If a setting has the wrong type or value.
    """

    project: str | None = None
    _: KW_ONLY
    entity: str | None = None
    tags: Sequence[str] | None = None
    every_steps: int = 10

    def __post_init__(self) -> None:
        for setting, name in (("project", self.project), ("entity", self.entity)):
            if name is not None and not (isinstance(name, str) and name.strip()):
                validation.refuse(f"WandB.{setting}", name, "use a name")
        project = self.project or ""
        if len(project) > _MAX_PROJECT_LENGTH or set(project) & set(_NOT_IN_PROJECT):
            fix = f"use at most {_MAX_PROJECT_LENGTH} characters, and none of {_NOT_IN_PROJECT}"
            validation.refuse("WandB.project", project, fix)
        validation.check_instance(
            "WandB.tags", self.tags, (list, tuple, type(None)), "a list of strings"
        )
        for tag in self.tags or ():
            if not (isinstance(tag, str) and 0 < len(tag) <= _MAX_TAG_LENGTH):
                validation.refuse("WandB.tags", tag, f"use 1 to {_MAX_TAG_LENGTH} characters")
        validation.check_integer("WandB.every_steps", self.every_steps)
