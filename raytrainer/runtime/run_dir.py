"""Manages a run's folder for the driver: its lock, `run.json`, `job.json` and request files.

Another process writes a request file to ask the run to stop or to record a profiler trace.
"""

from __future__ import annotations

import contextlib
import functools
import getpass
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from typing import Any

import pyarrow.fs as pafs

from raytrainer.checkpoint.store import CheckpointStore
from raytrainer.control.coordinator import TraceRequest
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.identity.comparison import is_valid_identity
from raytrainer.identity.settings import is_valid_log
from raytrainer.loggers.factory import STORED_LOGGER_KEYS
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.destination import resolve_destination
from raytrainer.redaction import redact, redact_all
from raytrainer.runtime.run_repair import back_up_damaged_file, find_damage, repair
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files, wrap_storage_errors
from raytrainer.storage.lock import acquire_run_lock
from raytrainer.tracking.events import RunDescribed
from raytrainer.utils import validation
from raytrainer.utils.machine import is_in_ray_cache

_IN_RAY_CACHE = "lies in Ray's copy of the job's working folder, which Ray will delete"
_STOP_POLL_SECONDS = 1.0


def repair_identity(run: Files, accepts_changes: bool) -> list[str]:
    """Move the run's `job.json` to the `damaged` folder if it is malformed, and return warnings.

    That file has the fingerprints of the code, model and data that the run was trained with.

    Raises:
        ConfigError: The file is damaged and the run has steps or checkpoints, so a resume cannot be
            verified. `accepts_changes`, from `if_exists="resume"`, allows the resume anyway.
    """
    if not (error := find_damage(partial(read_job_file, run))):
        return []
    if not accepts_changes and (CheckpointStore(run).folders() or _has_steps(run)):
        raise ConfigError(
            f"{error}. Without it, nothing shows that the run {run.name!r} is this job's. If it "
            'is, pass if_exists="resume". Otherwise choose a new name, or pass if_exists="restart".'
        )
    note = f"{error}. {back_up_damaged_file(run, layout.JOB)}. The run is taken to be this job's."
    run.remove(layout.JOB)
    return [note]


def read_job_file(run: Files) -> dict[str, Any]:
    """Return the contents of the run's `job.json`, or an empty dict if there is no such file.

    Raises `DamagedError` if the file is malformed.
    """
    if not run.exists(layout.JOB):
        return {}
    document = run.read_json(layout.JOB)
    if (type(document.get("identity")), type(document.get("settings"))) != (dict, list):
        raise DamagedError(f"{run / layout.JOB} is damaged: it lacks an identity or settings")
    if not (is_valid_identity(document["identity"]) and is_valid_log(document["settings"])):
        raise DamagedError(f"{run / layout.JOB} is damaged: a value is of the wrong kind")
    return document


def _has_steps(run: Files) -> bool:
    """Return whether `run.json` is readable and records at least one step."""
    try:
        return bool(layout.read_run(run).get("steps"))
    except DamagedError:
        return False


def check_durable_storage(setting: str, files: Files, loggers: Iterable[object] = ()) -> None:
    """Raise `ConfigError` if `files`, or an MLflow logger's database, would be deleted by Ray.

    Ray deletes its temporary copy of a Ray job's working folder, with all that is stored there.
    `setting` names the argument that gave `files`. Call this before anything is written.
    """
    if (path := _path_on_disk(files)) is not None and is_in_ray_cache(path):
        raise ConfigError(
            f"{setting}: {files} {_IN_RAY_CACHE}, with all that is stored there. Set {setting} to "
            "an absolute path, such as ~/runs, or to an object store."
        )
    for logger in loggers:
        file = resolve_destination(logger, files).file if isinstance(logger, MLflow) else None
        if file is not None and is_in_ray_cache(file):
            raise ConfigError(
                f"MLflow's file {file} {_IN_RAY_CACHE}. Give MLFLOW_TRACKING_URI or "
                "MLflow(tracking_uri=) an absolute path, or a server's URL."
            )


def _path_on_disk(files: Files) -> str | None:
    """Return the local path of `files`, or None if they are on another file system."""
    filesystem, path = files.fs, files.root
    while isinstance(filesystem, pafs.SubTreeFileSystem):
        filesystem, path = filesystem.base_fs, filesystem.base_path + path
    return path if "local" in filesystem.type_name else None


class RunDirectory:
    """Locks a run's folder for one driver, and keeps the run's status and settings in `run.json`.

    It also polls for the files with which another process asks the run to stop or be profiled. An
    existing run is left untouched until `start`, and keeps its settings and params until
    `record_settings`.
    """

    def __init__(
        self, files: Files, metadata: dict[str, Any], accepts_changes: bool, settings_yaml: str
    ) -> None:
        self.files = files
        self._pending_yaml = settings_yaml
        self.stop_reason: str | None = None
        self.trace: TraceRequest | None = None
        self._is_released = threading.Event()
        self._pending_info = redact_all(metadata | _provenance())
        if len(json.dumps(self._pending_info, indent=1)) > validation.JSON_BYTES * 3 // 4:
            raise ConfigError("params is too large to record: keep it to settings, not data")
        self.description = RunDescribed(
            **{field.name: self._pending_info[field.name] for field in fields(RunDescribed)}
        )
        impatient_files = files.with_short_retries()
        with contextlib.ExitStack() as undo:
            try:
                with contextlib.suppress(DamagedError):
                    # A newer format is refused before anything is written.
                    layout.read_run(impatient_files)
                self._lock = acquire_run_lock(impatient_files)
                undo.callback(self._lock.release)
                # The session shows these to the user.
                self.warnings = [*repair_identity(files, accepts_changes), *repair(files)]
                stored = layout.read_run(impatient_files)
                _drop_requests(impatient_files)
                fresh = {"id": uuid.uuid4().hex, "created": time.time(), "steps": 0, "epochs": 0}
                self._document = {**fresh, **self._pending_info, **stored}
                self._document |= {
                    k: v for k, v in self._pending_info.items() if k in STORED_LOGGER_KEYS
                }
                self._document |= {"format": layout.FORMAT, "name": files.name}
                # This is true once the driver has written to the run, or has created it.
                self.is_written = not stored
                if self.is_written:
                    self._write(status="running", reason="")
                    self._write_settings_file()
            except OSError as error:
                raise ConfigError(
                    f"storage_path: cannot write to {files}: {error}. Choose another path."
                ) from None
            undo.pop_all()
        threading.Thread(target=self._poll_requests, name="raytrainer-stop", daemon=True).start()

    @property
    def lost_reason(self) -> str:
        """The reason why this driver may no longer write to the run, or an empty string."""
        return self._lock.lost_reason

    def start(self) -> None:
        """Mark the run as running in `run.json`."""
        self.is_written = True
        self._document.pop("failed_in_code", None)
        with wrap_storage_errors(self.files, "write to"):
            self._write(status="running", reason="")

    def add_settings(self, settings: dict[str, Any]) -> None:
        """Add `settings` to the run settings that `record_settings` will write to `run.json`."""
        known = self._pending_info.get("settings", self._document["settings"])
        self._pending_info = self._pending_info | {"settings": known | redact_all(settings)}

    def record_settings(self) -> None:
        """Store this fit's settings and params in `run.json` and `settings.yaml`.

        Call this only after an optimizer step, so that a fit that trains nothing leaves the stored
        settings as they were.
        """
        pending, self._pending_info = self._pending_info, {}
        if (
            any(self._document.get(key) != value for key, value in pending.items())
            and not self.lost_reason
        ):
            with wrap_storage_errors(self.files, "write to"):
                self._write(**pending)
        if self._pending_yaml and not self.lost_reason:
            with wrap_storage_errors(self.files, "write to"):
                self._write_settings_file()

    def end(self, status: str, reason: str, **extra_fields: int) -> None:
        """Store the run's final status, if this driver has started it and still holds the lock."""
        if self.is_written and not self.lost_reason:
            with wrap_storage_errors(self.files, "write to"):
                self._write(
                    status=status, reason=redact(reason)[: validation.TEXT_LENGTH], **extra_fields
                )

    def release(self) -> None:
        """Release the run's lock, stop polling for stop and profile request files, and delete them.

        The id of the MLflow run, if any, is first copied into `run.json`.
        """
        self._is_released.set()
        with contextlib.suppress(OSError, CheckpointError):
            if self.is_written and not self.lost_reason:
                _drop_requests(self.files)
                if run_id := self.files.read_json(layout.MLFLOW).get("run_id"):
                    self._write(mlflow_run_id=run_id)
        self._lock.release()

    def _write(self, **changes: Any) -> None:
        """Apply `changes` to `run.json`, and write it."""
        self._document |= {**changes, "updated": time.time()}
        self.files.write_json(layout.RUN, self._document)

    def _write_settings_file(self) -> None:
        """Write this fit's `settings.yaml`, unless that has been done."""
        if text := self._pending_yaml:
            self._pending_yaml = ""
            self.files.write(layout.SETTINGS, text.encode())

    def _poll_requests(self) -> None:
        """Watch for the files with which another process asks the run to stop or be profiled.

        Until `release` is called, this copies a stop request's reason to `self.stop_reason`, and a
        profiling request to `self.trace`.
        """
        while not self._is_released.wait(_STOP_POLL_SECONDS):
            with contextlib.suppress(OSError, CheckpointError):
                if request := self.files.read_json(layout.STOP):
                    self.stop_reason = str(request.get("reason"))
                request = self.files.read_json(layout.PROFILE_REQUEST)  # Rank 0 removes it.
                key, steps = str(request.get("id")), request.get("steps")
                self.trace = TraceRequest(key, steps) if isinstance(steps, int) else None


def _drop_requests(run: Files) -> None:
    """Delete the files with which another process has asked the run to stop or be profiled."""
    run.remove(layout.STOP)
    run.remove(layout.PROFILE_REQUEST)


@functools.cache
def _versions() -> dict[str, str]:
    """Return the versions of Python and the main packages, cached since looking them up is slow."""
    versions = {"python": platform.python_version()}
    for package in ("raytrainer", "torch", "ray", "mlflow"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _provenance() -> dict[str, Any]:
    """Return the package versions, the script's git commit and the user's name."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    commit = None
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        folder = os.path.dirname(os.path.abspath(script)) if script else None
        command = ["git", "rev-parse", "HEAD"]
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True)
        commit = done.stdout.decode().strip()
    user = None
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        user = getpass.getuser()
    return {"versions": dict(_versions()), "git_commit": commit, "user": user}
