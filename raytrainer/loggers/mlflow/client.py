"""MLflow's client, with its traps taken care of."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from raytrainer.loggers.mlflow.settings import SQLITE, MLflow
from raytrainer.redaction import redact

_ID_TAG = "raytrainer.id"
_KEY_LENGTH = 250
# Without this tag, MLflow's page opens an experiment in its view for traces.
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
_first_use = threading.Lock()


def legal_key(name: str) -> str:
    """A key that MLflow accepts. One that had to change gets a suffix, so no two collide."""
    parts = re.sub(r"[^\w\-. :/]", "_", name).split("/")
    key = "/".join(part if part.strip(".") else "_" for part in parts).replace("..", "__")
    if key == name and len(key) <= _KEY_LENGTH:
        return key
    suffix = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:4]
    return f"{key[: _KEY_LENGTH - 5]}-{suffix}"


class Client:
    def __init__(self, settings: MLflow) -> None:
        assert settings.tracking_uri is not None
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # We retry ourselves. MLflow's own retries can hold one call for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        import mlflow

        logging.getLogger("mlflow.store").setLevel(logging.WARNING)
        self.uri = uri = settings.tracking_uri
        self._tags = {legal_key(str(k)): redact(str(v)) for k, v in (settings.tags or {}).items()}
        self._file = Path(unquote(uri.removeprefix(SQLITE))) if uri.startswith(SQLITE) else None
        with self._alone():
            self.api: Any = mlflow.MlflowClient(uri)
            self.experiment_id = self._experiment(settings.experiment)

    def find_or_create(self, own_id: str, name: str, known: str | None = None) -> Any:
        """The one MLflow run of ours with this id, even if a crash kept us from noting it."""
        from mlflow.exceptions import MlflowException

        if known is not None:
            try:
                if (run := self.api.get_run(known)).info.lifecycle_stage == "active":
                    return run
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        token = hashlib.sha256(own_id.encode()).hexdigest()[:32]  # Safe inside a filter.
        found = self.api.search_runs([self.experiment_id], f"tags.`{_ID_TAG}` = '{token}'")
        tags = {**self._tags, _ID_TAG: token}
        return (
            found[0] if found else self.api.create_run(self.experiment_id, tags=tags, run_name=name)
        )

    def describe(self, run: Any, params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        """A param cannot change, so a setting that has changed since is shown as a tag."""
        from mlflow.entities import Param, RunTag

        logged = run.data.params
        texts = {legal_key(key): str(value)[:6000] for key, value in params.items()}
        changed = {legal_key(f"now.{k}"): v for k, v in texts.items() if logged.get(k, v) != v}
        self.api.log_batch(
            run.info.run_id,
            params=[Param(key, text) for key, text in texts.items() if key not in logged],
            tags=[
                RunTag(k, str(v)[:5000]) for k, v in {**tags, **self._tags, **changed}.items() if v
            ],
        )

    def _experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if (found := self.api.get_experiment_by_name(name)) is None:
            artifacts = (self._file.parent / "mlruns").as_uri() if self._file else None
            try:
                return str(self.api.create_experiment(name, artifacts, _FOR_TRAINING))
            except MlflowException:  # Another run may have been quicker.
                if (found := self.api.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage != "active":
            raise ValueError(f"the experiment {name!r} was deleted; restore it, or name another")
        return str(found.experiment_id)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """A SQLite file's first use runs migrations, which must not run twice at once."""
        if self._file is None:
            yield
            return
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with _first_use, open(self._file.with_name(f".{self._file.name}.lock"), "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            yield
