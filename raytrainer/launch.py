"""Carries out one call of the trainer: picks where it runs, and sets the driver up around it."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from raytrainer.checkpoint.store import CheckpointStore, files_of, locate
from raytrainer.config import TrainerConfig, recorded
from raytrainer.control.signals import SignalHandler
from raytrainer.errors import CheckpointError, RaytrainerError, TrainingError
from raytrainer.loggers.factory import make_logger_factory
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.destination import MLflowDestination, resolve_destination
from raytrainer.loggers.mlflow.logger import log_warning
from raytrainer.loggers.mlflow.model_logging import log_model
from raytrainer.redaction import redact_error
from raytrainer.result import Result
from raytrainer.run import Run
from raytrainer.runtime.job import Job, JobFinished
from raytrainer.runtime.local import LocalBackend
from raytrainer.runtime.ray import connection, resources, worker_reuse
from raytrainer.runtime.run_dir import RunDirectory, check_lasting
from raytrainer.runtime.session import Backend, DriverSession
from raytrainer.runtime.torchrun import TorchrunBackend, is_launched
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.storage.if_exists import apply_if_exists
from raytrainer.text import printable
from raytrainer.tracking.recorder import RecorderConfig
from raytrainer.ui.display import print_line
from raytrainer.ui.factory import make_display
from raytrainer.utils import validation
from raytrainer.utils.machine import usable_cores

if TYPE_CHECKING:
    from raytrainer.runtime.ray.worker_group import ActorPool

_MODEL_UPLOAD_SECONDS = 600.0


class Launch:
    """While it is entered, signals are held back; leaving raises the one that came.

    A sweep's trial brings the `pool` that Tune has reserved for it.
    """

    def __init__(self, settings: TrainerConfig, pool: ActorPool | None = None) -> None:
        self._settings, self._pool = settings, pool
        self._signals = SignalHandler()
        self._stack = contextlib.ExitStack()
        self._joined: TorchrunBackend | None = None
        self._threads = settings.threads or (1 if settings.deterministic else None)

    def __enter__(self) -> Launch:
        settings = self._settings
        if is_launched():
            stall = settings.recovery.stall_seconds
            self._joined = TorchrunBackend(
                settings.device, self._threads, settings.deterministic, stall
            )
            self._stack.callback(self._joined.leave)
        self._stack.enter_context(self._signals)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._stack.close()
        if error is None or isinstance(error, Exception):
            self._signals.raise_deferred()
        if isinstance(error, RaytrainerError):
            redact_error(error)
            error.__traceback__ = None  # Our frames would only hide the user's, in its cause.

    def stop(self, reason: str) -> None:
        self._settings.interrupter.stop(reason)

    def kill(self) -> None:
        self._signals.kill()

    def fit(
        self, job: Job, prepare: Callable[[DriverSession], None] = lambda session: None
    ) -> Result:
        settings, joined = self._settings, self._joined
        storage = Files.at(settings.storage_path, settings.storage_filesystem)
        check_lasting("storage_path", storage, settings.loggers)
        name = joined.name(settings.name) if joined else settings.name or layout.generate_name()
        files = storage / name
        job, branch = replace(job, files=files), job.start_from
        if joined and (restart := joined.restart_point()):
            job = replace(job, start_from=files_of(locate(restart)))
        if joined and job.resuming:
            # Ray Train names the run, and a script may pass Ray Train's latest checkpoint back in.
            source = None if joined.is_restarted() else job.resuming.source
            job = replace(job, resuming=replace(job.resuming, is_named=True, source=source))
        if joined and joined.rank != 0:
            finished = self.conduct(job)
            joined.wait_for_all()
            return Result(job, finished, Run(files))
        if not (joined and joined.is_restarted()):
            _make_way(settings.if_exists, storage, name, job)
        loggers = [
            resolve_destination(e, storage) if isinstance(e, MLflow) else e
            for e in settings.loggers
        ]
        mlflow = next((logger for logger in loggers if isinstance(logger, MLflowDestination)), None)
        about = recorded(settings, job.learner, job.data["train"])
        about |= {"mlflow": mlflow.stored_fields()} if mlflow else {}
        if branch is not None:
            about["branch"] = {"from": branch.uri, "new_data": job.new_data}
        folder = RunDirectory(files, about, job.accepts_changes)
        try:
            recording = RecorderConfig(
                uuid.uuid4().hex,
                files,
                list(map(make_logger_factory, loggers)),
                settings.log_file,
                mlflow.environment if mlflow else {},
            )
            finished = self.conduct(job, recording, folder, prepare)
        except RaytrainerError as error:
            if folder.touched and not folder.lost:
                _say_what_stands(error, files)
            raise
        finally:
            folder.release()
        if joined:
            joined.wait_for_all()
        result = Result(job, finished, Run(files))
        if mlflow and mlflow.log_model and not self._signals.received:
            _upload_model(mlflow, result)
        if isinstance(settings.progress, str) and settings.progress != "none":
            lines = [
                result.summary(),
                "",
                f"Stored in {files}",
                mlflow.how_to_open(files) if mlflow else None,
            ]
            print_line(
                printable("\n".join(line for line in ["", *lines] if line is not None)), sys.stdout
            )
        return result

    def conduct(
        self,
        job: Job,
        recording: RecorderConfig | None = None,
        folder: RunDirectory | None = None,
        prepare: Callable[[DriverSession], None] = lambda session: None,
    ) -> JobFinished:
        settings = self._settings
        if job.output is not None:
            check_lasting("output", job.output)
        with contextlib.ExitStack() as stack:
            backend = self._joined or self._backend(stack)
            session = DriverSession(
                recording or RecorderConfig(uuid.uuid4().hex),
                folder,
                make_display(
                    settings.progress if folder else "none", self, folder.files if folder else None
                ),
                settings.interrupter,
                self._signals,
                settings.max_seconds if job.kind == "fit" else None,
            )
            prepare(session)
            return session.conduct(backend, job)

    def _backend(self, stack: contextlib.ExitStack) -> Backend:
        settings, pool = self._settings, self._pool
        workers, device = settings.workers, str(settings.device)
        gpus = torch.cuda.device_count() if device != "cpu" else 0
        if workers is None and pool is None:
            here = device not in ("auto", "cpu", "cuda") or (
                gpus <= 1 and not worker_reuse.on_cluster()
            )
            workers = 0 if here else None
        if workers == 0:
            return LocalBackend(settings.device, self._threads, settings.deterministic)
        stack.callback(
            self._signals.install
        )  # Leaving Ray changes the handlers, as joining it does.
        cpus = max(min(usable_cores(), 4), resources.cpus_needed(workers or max(gpus, 1)))
        keeper = stack.enter_context(worker_reuse.borrowed())
        ray = keeper.ray(cpus) if keeper else stack.enter_context(connection.RayConnection(cpus))
        from raytrainer.runtime.ray.backend import RayBackend, WorkerRequest

        request = WorkerRequest(workers, device, self._threads, cpus)
        return RayBackend(ray, request, settings.recovery, pool or keeper)


def _make_way(if_exists: str, storage: Files, name: str, job: Job) -> None:
    inside = job.start_from and job.start_from.root.startswith(f"{(storage / name).root}/")
    if if_exists == "restart" and inside:
        validation.refuse(
            "resume_from", str(job.start_from), "it is of the run that is to be moved aside"
        )
    if (aside := apply_if_exists(storage, name, if_exists)) is not None:
        logging.getLogger("raytrainer").warning(printable(f"The earlier run is now {aside}"))


def _say_what_stands(error: RaytrainerError, files: Files) -> None:
    """By the storage itself, so that it is true however the run has failed."""
    with contextlib.suppress(CheckpointError):
        newest = CheckpointStore(files.with_short_retries()).newest()
        text = (
            f"The checkpoint of step {newest.step} stands."
            if newest
            else "The run has no checkpoint."
        )
        if newest or isinstance(error, TrainingError):
            message = str(error)
            joined = f"{message}\n{text}" if "\n" in message else f"{message.rstrip('.')}. {text}"
            error.args = (joined,)


def _upload_model(mlflow: MLflowDestination, result: Result) -> None:
    """The run is safe in storage by now, so a failure here is only a warning."""
    problems: list[object] = ["it timed out" if result.mlflow_run_id else "MLflow was not reached"]

    def upload() -> None:
        try:
            log_model(mlflow, str(result.mlflow_run_id), result._best_model())
            problems.clear()
        except Exception as error:
            problems.append(error)

    if result.mlflow_run_id:
        thread = threading.Thread(target=upload, name="raytrainer-model", daemon=True)
        thread.start()
        thread.join(_MODEL_UPLOAD_SECONDS)
    if problems:
        log_warning(f"The model was not logged: {problems[-1]}")
