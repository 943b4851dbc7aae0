"""The `MLflow` logger's settings. MLflow itself is imported only where the logging happens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from raytrainer.redaction import redact
from raytrainer.utils import validation


@dataclass(frozen=True)
class MLflow:
    """Keeps one MLflow run up to date with the run's files.

    Attributes:
        tracking_uri: Defaults to the one that the script or its environment has given MLflow;
            else to `mlflow.db` in a local `storage_path`, or in the working folder.
        experiment: If left out, one that MLflow has been given goes before the default.
        every_steps: How often the `step/...` values are logged.
        log_model: At the end, log the best model for `mlflow.pytorch.load_model`.
    """

    tracking_uri: str | None = None
    _: KW_ONLY
    experiment: str | None = None
    every_steps: int = 10
    tags: Mapping[str, Any] | None = None
    log_model: bool = False

    def __post_init__(self) -> None:
        validation.instance("MLflow.tracking_uri", self.tracking_uri, (str, type(None)), "a URI")
        is_name = isinstance(self.experiment, str) and self.experiment.strip()
        if self.experiment is not None and not is_name:
            validation.refuse("MLflow.experiment", self.experiment, "use a name")
        validation.whole("MLflow.every_steps", self.every_steps)
        validation.instance("MLflow.tags", self.tags, (Mapping, type(None)), "a dict")
        validation.choice("MLflow.log_model", self.log_model, (False, True))

    def __repr__(self) -> str:
        return f"MLflow({redact(self.tracking_uri or '')!r}, experiment={self.experiment!r})"
