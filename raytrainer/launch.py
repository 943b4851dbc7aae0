"""Starts one call of `fit`, `evaluate` or `predict`: picks the back end and sets up the driver."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from raytrainer.checkpoint.store import CheckpointStore, checkpoint_folder, locate_checkpoint
from raytrainer.config import TrainerConfig, run_metadata
from raytrainer.control.signals import SignalHandler
from raytrainer.errors import CheckpointError, RaytrainerError, TrainingError
from raytrainer.integrations.huggingface.checkpoint_files import (
    registered_auto_classes,
    save_processor,
)
from raytrainer.loggers.factory import make_logger_factory, resolve_loggers, stored_logger_settings
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.loggers.mlflow.logger import log_warning
from raytrainer.loggers.mlflow.model_logging import log_model
from raytrainer.redaction import redact_error
from raytrainer.result import Result
from raytrainer.run import Run
from raytrainer.runtime.driver_session import Backend, DriverSession
from raytrainer.runtime.job import Job, JobFinished
from raytrainer.runtime.local import LocalBackend
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.runtime.ray import connection, resources, worker_reuse
from raytrainer.runtime.run_dir import RunDirectory, check_durable_storage
from raytrainer.runtime.torchrun import TorchrunBackend, is_launched
from raytrainer.settings.stored import settings_yaml
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.storage.if_exists import apply_if_exists
from raytrainer.text import printable
from raytrainer.tracking.recorder import RecorderConfig
from raytrainer.ui.display import print_line
from raytrainer.ui.factory import make_display
from raytrainer.utils import validation
from raytrainer.utils.imports import without_garbage_collection
from raytrainer.utils.machine import usable_cores

if TYPE_CHECKING:
    from raytrainer.runtime.ray.worker_group import ActorPool

_MODEL_UPLOAD_SECONDS = 600.0


class Launch:
    """Runs one `fit`, `evaluate` or `predict` in this process, on Ray or under torchrun.

    The trainer's settings and the environment select the back end. As a context manager it defers
    Ctrl-C and termination signals, so that the run can save, and raises them on exit. A sweep's
    trial passes the `pool` of actors that Tune has reserved for the trial.
    """

    def __init__(self, settings: TrainerConfig, pool: ActorPool | None = None) -> None:
        self._settings, self._pool = settings, pool
        self._signals = SignalHandler()
        self._stack = contextlib.ExitStack()
        self._launcher: TorchrunBackend | None = None
        self._threads = settings.threads or (1 if settings.deterministic else None)

    def __enter__(self) -> Launch:
        settings = self._settings
        if is_launched():
            stall = settings.recovery.stall_seconds
            self._launcher = TorchrunBackend(
                settings.device, self._threads, settings.deterministic, stall
            )
            with contextlib.ExitStack() as stack:
                stack.callback(self._launcher.close_group)
                self._launcher.check_peers(PeerLayout.of(settings))
                self._stack.push(stack.pop_all())
        self._stack.enter_context(self._signals)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        self._stack.close()
        if error is None or isinstance(error, Exception):
            self._signals.raise_deferred()
        if isinstance(error, RaytrainerError):
            redact_error(error)
            error.__traceback__ = None  # Our frames would only hide the user's, in its cause.

    def stop(self, reason: str) -> None:
        """Ask the run to save and stop. Progress displays call this."""
        self._settings.interrupter.stop(reason)

    def kill(self) -> None:
        """End the run at once, without saving. Progress displays call this."""
        self._signals.kill()

    def fit(
        self, job: Job, prepare: Callable[[DriverSession], None] = lambda session: None
    ) -> Result:
        """Open the run's folder and loggers, train as `job` specifies, and return the `Result`.

        `prepare` is called before the workers start. It gets the `DriverSession`, which feeds the
        progress display and updates the run's stored status.
        """
        settings, launcher = self._settings, self._launcher
        storage = Files.at(settings.storage_path, settings.storage_filesystem)
        check_durable_storage("storage_path", storage, settings.loggers)
        name = (
            launcher.broadcast_name(settings.name)
            if launcher
            else settings.name or layout.generate_name()
        )
        files = storage / name
        job, branch = replace(job, files=files), job.start_from
        processor_files = save_processor(job.learner.processor)
        job = replace(job, processor_files=processor_files, auto_classes=registered_auto_classes())
        if launcher and (restart := launcher.restart_point()):
            job = replace(
                job, start_from=checkpoint_folder(locate_checkpoint(restart)), imports=False
            )
        if launcher and job.resume_info:
            # Ray Train names the run, and a script may pass Ray Train's latest checkpoint back in.
            source = None if launcher.is_restarted() else job.resume_info.source
            job = replace(job, resume_info=replace(job.resume_info, is_named=True, source=source))
        if launcher and launcher.rank != 0:
            finished = self.run_job(job)
            launcher.barrier()
            return Result(job, finished, Run(files))
        loggers = resolve_loggers(settings.loggers, storage)
        if not (launcher and launcher.is_restarted()):
            _handle_existing_run(settings.if_exists, storage, name, job)
        mlflow = next((logger for logger in loggers if isinstance(logger, MLflowDestination)), None)
        metadata = run_metadata(settings, job.learner, job.data["train"])
        metadata |= stored_logger_settings(loggers)
        if branch is not None:
            metadata["branch"] = {"from": branch.uri, "new_data": job.new_data}
        folder = RunDirectory(
            files, metadata, job.accepts_changes, settings_yaml(settings, name=name)
        )
        try:
            recorder_config = RecorderConfig(
                uuid.uuid4().hex,
                files,
                list(map(make_logger_factory, loggers)),
                settings.log_file,
                mlflow.environment if mlflow else {},
                folder.description,
                driver_wants_media=not isinstance(settings.progress, str),
                slow_modules=["raytrainer.loggers.mlflow.preload"] if mlflow else [],
            )
            finished = self.run_job(job, recorder_config, folder, prepare)
        except RaytrainerError as error:
            if folder.is_written and not folder.lost_reason:
                _append_checkpoint_note(error, files)
            raise
        finally:
            folder.release()
        if launcher:
            launcher.barrier()
        result = Result(job, finished, Run(files))
        if mlflow and (mlflow.log_model or mlflow.register) and not self._signals.received:
            _upload_model(mlflow, result, job)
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

    def run_job(
        self,
        job: Job,
        recorder_config: RecorderConfig | None = None,
        folder: RunDirectory | None = None,
        prepare: Callable[[DriverSession], None] = lambda session: None,
    ) -> JobFinished:
        """Run one `fit`, `evaluate` or `predict` to its end, and return its outcome.

        `job` has the learner, data and settings, and runs in this process or on workers.
        `recorder_config` says where metrics are logged. Without a run `folder`, as for `evaluate`,
        no metrics are stored and no progress is shown. `prepare` is called with the `DriverSession`
        before the workers start.
        """
        settings = self._settings
        if job.learner.processor is not None:  # It may be large, or impossible to pickle.
            job = replace(job, learner=replace(job.learner, processor=None))
        if job.output is not None:
            check_durable_storage("output", job.output)
        with contextlib.ExitStack() as stack:
            recorder_config = recorder_config or RecorderConfig(uuid.uuid4().hex)
            backend = self._launcher or self._backend(stack, recorder_config.slow_modules)
            session = DriverSession(
                recorder_config,
                folder,
                make_display(
                    settings.progress if folder else "none", self, folder.files if folder else None
                ),
                settings.interrupter,
                self._signals,
                settings.max_seconds if job.kind == "fit" else None,
            )
            prepare(session)
            finished = session.run(backend, job)
        for callback, state in zip(job.learner.callbacks, finished.callback_states, strict=False):
            callback.load_state_dict(state)
        return finished

    def _backend(self, stack: contextlib.ExitStack, metrics_modules: Sequence[str]) -> Backend:
        """Return the in-process or the Ray back end. Closing `stack` disconnects from Ray."""
        settings, pool = self._settings, self._pool
        workers, device = settings.workers, str(settings.device)
        gpus = torch.cuda.device_count() if device != "cpu" else 0
        peers = PeerLayout.of(settings)
        if workers is None and pool is None:
            is_one_device = device not in ("auto", "cpu", "cuda")
            if is_one_device and peers.size > 1:
                fix = f"it trains in this process, but {peers} needs workers. Use 'cpu' or 'cuda'"
                validation.refuse("device", device, fix)
            in_process = is_one_device or (
                gpus <= 1 and peers.size == 1 and not worker_reuse.on_cluster()
            )
            workers = 0 if in_process else None
        if workers == 0:
            return LocalBackend(settings.device, self._threads, settings.deterministic)
        # Connecting to Ray and disconnecting from it both replace the signal handlers.
        stack.callback(self._signals.install)
        count = workers or max(gpus, peers.size)
        cpus = max(min(usable_cores(), 4), resources.cpus_needed(count))
        standby = resources.whole_bundles(settings.recovery.standby_workers, peers.tensor)
        ray_cpus = max(cpus, resources.cpus_needed(count, standby))
        cache = stack.enter_context(worker_reuse.borrow_cache())
        if cache:
            ray = cache.ray(ray_cpus, metrics_modules)
        else:
            ray = stack.enter_context(connection.RayConnection(ray_cpus, metrics_modules))
        # This imports Ray, which overlaps with the start of a private cluster.
        with without_garbage_collection():
            from raytrainer.runtime.ray.backend import RayBackend, WorkerRequest

        request = WorkerRequest(workers, device, self._threads, cpus, peers)
        return RayBackend(ray, request, settings.recovery, pool or cache)


def _handle_existing_run(if_exists: str, storage: Files, name: str, job: Job) -> None:
    """Apply `if_exists` to a stored run named `name`: keep the run, move it aside, or raise."""
    inside = job.start_from and job.start_from.root.startswith(f"{(storage / name).root}/")
    if if_exists == "restart" and inside:
        validation.refuse(
            "resume_from", str(job.start_from), "it is in the run that is to be moved aside"
        )
    if (aside := apply_if_exists(storage, name, if_exists)) is not None:
        logging.getLogger("raytrainer").warning(printable(f"The earlier run is now {aside}"))


def _append_checkpoint_note(error: RaytrainerError, files: Files) -> None:
    """Add to the error's message which checkpoint a resume would start from.

    This reads the storage, so the note is true however the run has failed.
    """
    with contextlib.suppress(CheckpointError):
        newest = CheckpointStore(files.with_short_retries()).newest()
        text = (
            f"The checkpoint of step {newest.step} stands."
            if newest
            else "The run has no checkpoint."
        )
        if newest or isinstance(error, TrainingError):
            message = str(error)
            text = f"{message}\n{text}" if "\n" in message else f"{message.rstrip('.')}. {text}"
            error.args = (text,)


def _upload_model(mlflow: MLflowDestination, result: Result, job: Job) -> None:
    """Log and register the best model. The run is already stored, so a failure only warns."""
    problems: list[object] = ["it timed out" if result.mlflow_run_id else "MLflow was not reached"]

    def upload() -> None:
        try:
            processor = type(job.learner.processor), job.processor_files
            log_model(mlflow, str(result.mlflow_run_id), result._best_model(), *processor)
            problems.clear()
        except Exception as error:
            problems.append(error)

    if result.mlflow_run_id:
        thread = threading.Thread(target=upload, name="raytrainer-model", daemon=True)
        thread.start()
        thread.join(_MODEL_UPLOAD_SECONDS)
    if problems:
        action = "logged and registered" if mlflow.register else "logged"
        log_warning(f"The model was not {action}: {problems[-1]}")
