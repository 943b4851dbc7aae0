"""Manages a sweep's parent run in MLflow, under which the trials' runs are nested."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raytrainer.loggers.mlflow.client import MLflowClient
from raytrainer.loggers.mlflow.destination import PARENT_TAG, MLflowDestination
from raytrainer.loggers.mlflow.logger import log_warning, sync_run
from raytrainer.run import Run, folder_of
from raytrainer.tracking.dispatch import EXIT_SECONDS


class MLflowParentRun:
    """Opens and closes a sweep's parent run in MLflow. An outage only causes a warning.

    The constructor starts to open the run in the background.
    """

    def __init__(
        self, destination: MLflowDestination, sweep_id: str, name: str, params: Mapping[str, Any]
    ):
        self._destination, self._sweep_id = destination, sweep_id
        self._name, self._params = name, params
        self._client: MLflowClient | None = None
        self._run_id: str | None = None
        self._wait_until_open = self._start_in_background(self._open)

    def trial_destination(self) -> MLflowDestination:
        """Return the MLflow logger settings that nest a trial's run under the sweep's parent run.

        This waits for the parent run to open. If opening fails, the trials' runs are not nested.
        """
        self._wait_until_open()
        return (
            self._destination
            if self._run_id is None
            else self._destination.nested_under(self._run_id)
        )

    def close(self, status: str, trials: Sequence[Run] = ()) -> None:
        """End the sweep's parent run in MLflow with `status`.

        First, any of `trials` whose MLflow run may be missing or incomplete, as after a crash, is
        uploaded from its folder and nested under the parent run.
        """

        def close() -> None:
            opened_late = self._run_id is None
            client = self._open() if opened_late else self._client
            assert client is not None
            for trial in trials:
                # A trial that Tune killed could not close its own run.
                if opened_late or trial.status == "crashed" or not trial.mlflow_run_id:
                    run_id = sync_run(folder_of(trial), self._destination.tracking_uri)
                    client.api.set_tag(run_id, PARENT_TAG, self._run_id)
            client.api.set_terminated(self._run_id, status)

        self._wait_until_open()
        self._start_in_background(close)()

    def _open(self) -> MLflowClient:
        """Find or create the sweep's MLflow run, mark it as running, and return the API client."""
        self._client = client = MLflowClient(self._destination, log_warning)
        run = client.find_or_create(self._sweep_id, self._name)
        client.log_params_and_tags(run, self._params, {})
        client.api.update_run(run.info.run_id, "RUNNING")
        self._run_id = run.info.run_id
        return client

    def _start_in_background(self, work: Callable[[], object]) -> Callable[[], None]:
        """Start `work` in a thread, and return a function that waits for it up to a deadline.

        That function logs a warning if `work` failed or timed out.
        """
        problems: list[object] = ["it timed out"]
        deadline = time.monotonic() + (120.0 if self._destination.file else EXIT_SECONDS)

        def run() -> None:
            try:
                work()
                problems.clear()
            except Exception as error:
                problems.append(error)

        def wait() -> None:
            thread.join(max(deadline - time.monotonic(), 0))
            if problems:
                log_warning(
                    f"Cannot update the sweep's parent run in MLflow ({problems[-1]}). "
                    "The sweep is not affected."
                )
                problems.clear()

        thread = threading.Thread(target=run, name="raytrainer-parent", daemon=True)
        thread.start()
        return wait
