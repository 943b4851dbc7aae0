"""Resolves a run's W&B project, server and mode from the script's environment and folder."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from raytrainer.errors import ConfigError
from raytrainer.loggers.wandb.config import WandB
from raytrainer.redaction import redact

# These variables select or configure the script's own W&B run, which is not the logger's.
_OWN_RUN_VARIABLES = (
    *("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM"),
    *("WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_LAUNCH", "WANDB_LAUNCH_CONFIG_PATH"),
    "WANDB_CONFIG_PATHS",
)
_PATH_SUFFIXES = ("_DIR", "_FILE")
_FILE_SETTINGS = ("mode", "base_url", "project", "entity")
# A later `raytrainer sync` needs these to reach the same run in the same way.
_STORED_VARIABLES = ("MODE", "BASE_URL", "DIR", "NAME", "RUN_GROUP", "JOB_TYPE")


@dataclass(frozen=True)
class WandBDestination(WandB):
    """Holds `WandB` settings together with the script's `WANDB_` variables.

    They therefore mean the same in any process and working folder.
    """

    environment: Mapping[str, str] = field(default_factory=dict, kw_only=True, repr=False)

    @property
    def mode(self) -> str:
        """Whether W&B's client is `"online"`, `"offline"` or `"disabled"`."""
        modes = {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}
        return modes.get(self.environment.get("WANDB_MODE", ""), "online")

    def for_trials(self, sweep_name: str) -> Self:
        """Return a copy whose runs keep their own names, and are grouped as one sweep."""
        environment = {"WANDB_RUN_GROUP": sweep_name, **self.environment}
        environment.pop("WANDB_NAME", None)
        return replace(self, environment=environment)

    def stored_fields(self) -> dict[str, Any]:
        """Return the settings to store with the run, which do not include the API key."""
        names = (f"WANDB_{name}" for name in _STORED_VARIABLES)
        variables = {name: self.environment[name] for name in names if name in self.environment}
        settings = {name: getattr(self, name) for name in ("project", "entity", "tags")}
        return {**settings, "every_steps": self.every_steps, "environment": variables}


def resolve_wandb(settings: WandB) -> WandBDestination:
    """Complete the settings from this process's environment and W&B's settings files.

    Raises `ConfigError` if wandb is missing, or rejects one of its variables.
    """
    if isinstance(settings, WandBDestination):
        return settings
    environment = _read_settings_files() | _read_variables()
    tags = [*(settings.tags or ()), *filter(None, environment.pop("WANDB_TAGS", "").split(","))]
    return WandBDestination(
        settings.project or environment.get("WANDB_PROJECT") or "raytrainer",
        entity=settings.entity or environment.get("WANDB_ENTITY"),
        tags=list(dict.fromkeys(tags)),
        every_steps=settings.every_steps,
        environment=environment,
    )


def stored_wandb(stored: Mapping[str, Any]) -> WandBDestination:
    """Rebuild the settings that were stored with a run. This process's variables take priority.

    The stored server gets this process's login only if this process is set up for that server.
    """
    variables = _read_settings_files() | _read_variables()
    server = stored["environment"].get("WANDB_BASE_URL")
    if server and "WANDB_BASE_URL" not in variables:
        raise ConfigError(f"The run was logged to W&B at {server}. Set WANDB_BASE_URL to send it.")
    return WandBDestination(**{**stored, "environment": {**stored["environment"], **variables}})


def _read_variables() -> dict[str, str]:
    """Return this process's `WANDB_` variables that apply to the logger, with absolute paths."""
    return {
        name: os.path.abspath(os.path.expanduser(value)) if name.endswith(_PATH_SUFFIXES) else value
        for name, value in os.environ.items()
        if name.startswith("WANDB_") and value and name not in _OWN_RUN_VARIABLES
    }


def _read_settings_files() -> dict[str, str]:
    """Return what commands such as `wandb offline` have set, as the equivalent variables."""
    try:
        from wandb import Settings
    except ImportError as error:
        raise ConfigError(
            f"loggers: WandB needs the wandb package ({error}). "
            "Install it with `pip install 'raytrainer[wandb]'`."
        ) from None
    settings = Settings(silent=True)
    folder = os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb"
    settings.settings_system = os.path.join(os.path.expanduser(folder), "settings")
    settings.update_from_system_settings()
    names = settings.model_fields_set.intersection(_FILE_SETTINGS)
    variables = {f"WANDB_{name.upper()}": str(getattr(settings, name)) for name in names}
    try:
        settings.update_from_env_vars(_read_variables())
    except Exception as error:
        problem = redact(str(error))
        raise ConfigError(f"loggers: W&B rejects a WANDB_ variable: {problem}") from None
    return variables
