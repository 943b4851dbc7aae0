"""Where a run goes in MLflow: decided once, by what the script and its environment say."""

from __future__ import annotations

import importlib.util
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from raytrainer.errors import ConfigError
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.redaction import redact
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.utils import validation
from raytrainer.utils.machine import imported_module, is_in_rays_cache

PARENT_TAG = "mlflow.parentRunId"
_SQLITE = "sqlite:///"
_VARIABLES = ("MLFLOW_", "DATABRICKS_", "REQUESTS_CA_BUNDLE")
_RECORDED = ("tracking_uri", "experiment", "experiment_id", "every_steps", "tags", "log_model")


@dataclass(frozen=True, repr=False)
class MLflowDestination(MLflow):
    """It means the same in every process, whatever that one's folder and environment."""

    tracking_uri: str = ""
    experiment_id: str | None = field(default=None, kw_only=True)  # It goes before the name.
    # What MLflow's client reads, its credentials among it. It is never stored.
    environment: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def file(self) -> Path | None:
        if not self.tracking_uri.startswith(_SQLITE):
            return None
        return Path(unquote(self.tracking_uri.removeprefix(_SQLITE).partition("?")[0]))

    def under(self, parent: str) -> Self:
        return replace(self, tags={**(self.tags or {}), PARENT_TAG: parent})

    def recorded(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name in _RECORDED}

    def how_to_open(self, run: Files) -> str | None:
        about, uri = run.read_json(layout.MLFLOW), redact(self.tracking_uri).rstrip("/")
        if "run_id" not in about:
            return None
        if uri.startswith("http"):
            return f"In MLflow: {uri}/#/experiments/{about['experiment_id']}/runs/{about['run_id']}"
        if uri.startswith(("sqlite", "postgresql", "mysql", "mssql", "file:")):
            return f"Open it in MLflow: mlflow ui --backend-store-uri {shlex.quote(uri)}"
        return f"In MLflow: run {about['run_id']} at {uri}"


def resolved(settings: MLflow, storage: Files) -> MLflowDestination:
    if isinstance(settings, MLflowDestination):
        return settings
    active, chosen, theirs = _state_of_mlflow()
    found = MLflowDestination(
        _uri(settings.tracking_uri, theirs, storage),
        **{name: getattr(settings, name) for name in ("experiment", "every_steps", "log_model")},
        tags=settings.tags,
    )
    # Ids mean nothing in another store.
    home = theirs or os.environ.get("MLFLOW_TRACKING_URI") or found.tracking_uri
    at_home = redact(found.tracking_uri).rstrip("/") == redact(_absolute(home)).rstrip("/")
    parent = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
    if parent and at_home and PARENT_TAG not in (found.tags or {}):
        found = found.under(parent)
    if found.experiment is None:
        ids = (active and active.info.experiment_id, chosen, os.environ.get("MLFLOW_EXPERIMENT_ID"))
        default = "/Shared/raytrainer" if _is_databricks(found) else "raytrainer"
        found = replace(
            found,
            experiment=os.environ.get("MLFLOW_EXPERIMENT_NAME") or default,
            experiment_id=next(filter(None, ids), None) if at_home else None,
        )
    is_path = str(found.experiment).startswith("/")
    if _is_databricks(found) and not (found.experiment_id or is_path):
        fix = "Databricks takes a path in the workspace, such as '/Users/LOGIN/NAME'"
        validation.refuse("MLflow.experiment", found.experiment, fix)
    return replace(found, environment=_environment(found.tracking_uri))


def from_record(recorded: Mapping[str, Any], uri: str | None, storage: Files) -> MLflowDestination:
    """For a stored run. Its URI has no password in it, so one from the environment comes first."""
    if not (known := {name: recorded[name] for name in _RECORDED if name in recorded}):
        return resolved(MLflow(uri), storage)
    uri = _uri(uri, known["tracking_uri"], storage)
    if redact(uri) != known["tracking_uri"]:
        known.pop("experiment_id", None)
    return MLflowDestination(**{**known, "tracking_uri": uri}, environment=_environment(uri))


def _state_of_mlflow() -> tuple[Any, str | None, str | None]:
    """The script's active run, the experiment that it has set, and the URI that they are at."""
    if (fluent := imported_module("mlflow.tracking.fluent")) is None:
        return None, None, None
    active, chosen = fluent.active_run(), getattr(fluent, "_active_experiment_id", None)
    return active, chosen, sys.modules["mlflow"].get_tracking_uri() if active or chosen else None


def _uri(given: str | None, theirs: str | None, storage: Files) -> str:
    if importlib.util.find_spec("mlflow") is None:
        raise ConfigError("loggers: MLflow is not installed. Install it, or use loggers=[].")
    if uri := given or os.environ.get("MLFLOW_TRACKING_URI"):
        if uri.startswith("file:") or not ("://" in uri or uri.startswith(("databricks", "arn:"))):
            validation.refuse("MLflow.tracking_uri", uri, "use sqlite:///FILE or a server's URL")
    elif not (uri := theirs):
        folder = storage.root if storage.local else os.getcwd()
        if not storage.local and is_in_rays_cache(folder):
            folder = os.path.expanduser("~")
        return sqlite_uri(os.path.join(folder, "mlflow.db"))
    return _absolute(uri)


def sqlite_uri(path: str) -> str:
    # SQLAlchemy decodes the path, and takes a question mark for the start of options.
    return _SQLITE + path.replace("%", "%25").replace("?", "%3F")


def _absolute(uri: str) -> str:
    if not uri.startswith(_SQLITE):
        return uri
    return _SQLITE + os.path.abspath(os.path.expanduser(uri.removeprefix(_SQLITE)))


def _is_databricks(destination: MLflowDestination) -> bool:
    return destination.tracking_uri.startswith("databricks")


def _environment(uri: str) -> dict[str, str]:
    signs = uri.startswith("arn:") or "MLFLOW_TRACKING_AWS_SIGV4" in os.environ
    names = (*_VARIABLES, *["AWS_"] * signs, *["AZURE"] * uri.startswith("azureml:"))
    return {name: value for name, value in os.environ.items() if name.startswith(names)}
