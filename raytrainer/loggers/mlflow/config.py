"""Defines the `MLflow` logger's settings, without importing MLflow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from raytrainer.redaction import redact
from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names


@check_argument_names
@dataclass(frozen=True)
class MLflow:
    """Logs a run to MLflow, and catches up after outages. Pass it in the `Trainer`'s `loggers`.

    Attributes:
        tracking_uri: A server's URL, or `sqlite:///FILE`. Defaults to the URI that the script or
            its environment has given MLflow, else to `mlflow.db` in a local `storage_path`, else to
            `mlflow.db` in the working folder.
        experiment: The experiment's name. Defaults to the experiment that the script or its
            environment has given MLflow, else to `"raytrainer"` (`"/Shared/raytrainer"` on
            Databricks).
        every_steps: The interval, in steps, at which the `step/...` values are logged.
        tags: Tags to set on the MLflow run.
        log_model: Whether to log the best model at the end, for `mlflow.pytorch.load_model` and
            `mlflow.pyfunc.load_model`.
        register: The name under which to add that model to MLflow's model registry. The model is
            then logged even without `log_model`.

    Raises:
        ConfigError: If a setting has the wrong type or value.
    """

    tracking_uri: str | None = None
    _: KW_ONLY
    experiment: str | None = None
    every_steps: int = 10
    tags: Mapping[str, Any] | None = None
    log_model: bool = False
    register: str | None = None

    def __post_init__(self) -> None:
        validation.check_instance(
            "MLflow.tracking_uri", self.tracking_uri, (str, type(None)), "a URI"
        )
        for setting, name in (("experiment", self.experiment), ("register", self.register)):
            if name is not None and not (isinstance(name, str) and name.strip()):
                validation.refuse(f"MLflow.{setting}", name, "use a name")
        validation.check_integer("MLflow.every_steps", self.every_steps)
        validation.check_instance("MLflow.tags", self.tags, (Mapping, type(None)), "a dict")
        validation.check_choice("MLflow.log_model", self.log_model, (False, True))

    def __repr__(self) -> str:
        return f"MLflow({redact(self.tracking_uri or '')!r}, experiment={self.experiment!r})"
