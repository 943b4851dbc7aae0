"""A sweep's own MLflow run, whose children are the trials. An outage never fails the sweep."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raytrainer.loggers.mlflow.client import MLflowClient
from raytrainer.loggers.mlflow.destination import PARENT_TAG, MLflowDestination
from raytrainer.loggers.mlflow.logger import sync, warn_here
from raytrainer.run import Run, folder_of
from raytrainer.tracking.dispatch import EXIT_SECONDS


class MLflowParentRun:
    """Building one starts to open the run, in the background."""

    def __init__(
        self, settings: MLflowDestination, own_id: str, name: str, params: Mapping[str, Any]
    ):
        self._settings, self._own_id, self._name, self._params = settings, own_id, name, params
        self._client: MLflowClient | None = None
        self._run_id: str | None = None
        self._opened = self._attempt(self._open)

    def for_trials(self) -> MLflowDestination:
        self._opened()
        return self._settings if self._run_id is None else self._settings.under(self._run_id)

    def close(self, status: str, trials: Sequence[Run] = ()) -> None:
        def close() -> None:
            late = self._run_id is None
            client = self._open() if late else self._client
            assert client is not None
            for trial in trials:
                # A trial that Tune killed could not close its own run.
                if late or trial.status == "crashed" or not trial.mlflow_run_id:
                    run_id = sync(folder_of(trial), self._settings.tracking_uri)
                    client.api.set_tag(run_id, PARENT_TAG, self._run_id)
            client.api.set_terminated(self._run_id, status)

        self._opened()
        self._attempt(close)()

    def _open(self) -> MLflowClient:
        self._client = client = MLflowClient(self._settings, warn_here)
        run = client.find_or_create(self._own_id, self._name)
        client.describe(run, self._params, {})
        client.api.update_run(run.info.run_id, "RUNNING")
        self._run_id = run.info.run_id
        return client

    def _attempt(self, work: Callable[[], object]) -> Callable[[], None]:
        """Start `work`. Returns a function that waits for it, within bounds."""
        problems: list[object] = ["it timed out"]
        deadline = time.monotonic() + (120.0 if self._settings.file else EXIT_SECONDS)

        def run() -> None:
            try:
                work()
                problems.clear()
            except Exception as error:
                problems.append(error)

        def wait() -> None:
            thread.join(max(deadline - time.monotonic(), 0))
            if problems:
                text = f"MLflow missed the sweep's own run ({problems[-1]}). The sweep is unharmed."
                warn_here(text)
                problems.clear()

        thread = threading.Thread(target=run, name="raytrainer-parent", daemon=True)
        thread.start()
        return wait
