"""The `MLflow` logger's settings. MLflow itself is imported only where the logging happens."""

from __future__ import annotations

import importlib.util
import os
import shlex
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from raytrainer import checks
from raytrainer.errors import ConfigError
from raytrainer.redaction import redact
from raytrainer.storage import layout
from raytrainer.storage.files import Files

SQLITE = "sqlite:///"
PARENT_TAG = "mlflow.parentRunId"


@dataclass(frozen=True)
class MLflow:
    """Keeps one MLflow run up to date with the run's files.

    Attributes:
        tracking_uri: Defaults to `MLFLOW_TRACKING_URI`; else to `mlflow.db` in a local
            `storage_path`, or in the working folder.
        every_steps: How often the `step/...` values are logged.
        log_model: At the end, log the best model for `mlflow.pytorch.load_model`.
    """

    tracking_uri: str | None = None
    _: KW_ONLY
    experiment: str = "raytrainer"
    every_steps: int = 10
    tags: Mapping[str, Any] | None = None
    log_model: bool = False

    def __post_init__(self) -> None:
        checks.instance("MLflow.tracking_uri", self.tracking_uri, (str, type(None)), "a URI")
        if not isinstance(self.experiment, str) or not self.experiment.strip():
            checks.refuse("MLflow.experiment", self.experiment, "use a name")
        checks.whole("MLflow.every_steps", self.every_steps)
        checks.instance("MLflow.tags", self.tags, (Mapping, type(None)), "a dict")
        checks.choice("MLflow.log_model", self.log_model, (False, True))

    def __repr__(self) -> str:
        return f"MLflow({redact(self.tracking_uri or '')!r}, experiment={self.experiment!r})"


def resolved(settings: MLflow, storage: Files) -> MLflow:
    """With a URI that means the same in every process, whatever its working folder."""
    if importlib.util.find_spec("mlflow") is None:
        raise ConfigError("loggers: MLflow is not installed. Install it, or use loggers=[].")
    uri = settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        path = os.path.join(storage.root if storage.local else os.getcwd(), "mlflow.db")
        # SQLAlchemy decodes the path, and takes a question mark for the start of options.
        uri = SQLITE + path.replace("%", "%25").replace("?", "%3F")
    elif uri.startswith(SQLITE):
        uri = SQLITE + os.path.abspath(os.path.expanduser(uri.removeprefix(SQLITE)))
    elif uri.startswith("file:") or not ("://" in uri or uri.startswith("databricks")):
        checks.refuse("MLflow.tracking_uri", uri, "use sqlite:///FILE or a server's URL")
    return replace(settings, tracking_uri=uri)


def how_to_open(settings: MLflow, run: Files) -> str | None:
    about, uri = run.read_json(layout.MLFLOW), redact(settings.tracking_uri or "").rstrip("/")
    if "run_id" not in about:
        return None
    if uri.startswith("http"):
        return f"In MLflow: {uri}/#/experiments/{about['experiment_id']}/runs/{about['run_id']}"
    return f"Open it in MLflow: mlflow ui --backend-store-uri {shlex.quote(uri)}"
