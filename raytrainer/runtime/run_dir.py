"""The driver's hold on a run's folder: its claim, its `run.json` and what is asked of it.

Refuses to store anything in a folder that Ray will delete.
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
from typing import Any

import pyarrow.fs as pafs

from raytrainer.control.coordinator import TraceRequest
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.destination import resolve_destination
from raytrainer.redaction import redact, redact_all
from raytrainer.runtime.job_repair import repair_identity
from raytrainer.runtime.run_repair import repair
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files, wrap_storage_errors
from raytrainer.storage.lock import acquire_run_lock
from raytrainer.utils import validation
from raytrainer.utils.machine import is_in_ray_cache

_CACHED = "lies in Ray's copy of the job's working folder, which Ray will delete"
_STOP_POLL_SECONDS = 1.0


def check_lasting(setting: str, files: Files, loggers: Iterable[object] = ()) -> None:
    """Raise `ConfigError` if `files`, or the file of an MLflow logger, would be lost.

    `setting` is the argument that gave `files`. Call this before anything is written.
    """
    if (path := _path_on_disk(files)) is not None and is_in_ray_cache(path):
        raise ConfigError(
            f"{setting}: {files} {_CACHED}, with all that is stored there. Set {setting} to an "
            "absolute path, such as ~/runs, or to an object store."
        )
    for logger in loggers:
        file = resolve_destination(logger, files).file if isinstance(logger, MLflow) else None
        if file is not None and is_in_ray_cache(file):
            raise ConfigError(
                f"MLflow's file {file} {_CACHED}. Give MLFLOW_TRACKING_URI or "
                "MLflow(tracking_uri=) an absolute path, or a server's URL."
            )


def _path_on_disk(files: Files) -> str | None:
    filesystem, path = files.fs, files.root
    while isinstance(filesystem, pafs.SubTreeFileSystem):
        filesystem, path = filesystem.base_fs, filesystem.base_path + path
    return path if "local" in filesystem.type_name else None


class RunDirectory:
    """A run that exists already is left untouched until `start`, and keeps its settings and
    params until `describe`."""

    def __init__(self, files: Files, about: dict[str, Any], accepts_changes: bool) -> None:
        self.files = files
        self.stop_reason: str | None = None
        self.trace: TraceRequest | None = None
        self._released = threading.Event()
        self._news = redact_all(about | _provenance())
        if len(json.dumps(self._news, indent=1)) > validation.JSON_BYTES * 3 // 4:
            raise ConfigError("params is too large to record: keep it to settings, not data")
        quick = files.with_short_retries()
        with contextlib.ExitStack() as undo:
            try:
                with contextlib.suppress(DamagedError):
                    layout.read_run(quick)  # A newer format is refused before anything is written.
                self._claim = acquire_run_lock(quick)
                undo.callback(self._claim.release)
                # What the user is to be told.
                self.warnings = [*repair_identity(files, accepts_changes), *repair(files)]
                before = layout.read_run(quick)
                _drop_requests(quick)
                fresh = {"id": uuid.uuid4().hex, "created": time.time(), "steps": 0, "epochs": 0}
                self._document = {**fresh, **self._news, **before}
                self._document |= {k: v for k, v in self._news.items() if k == "mlflow"}
                self._document |= {"format": layout.FORMAT, "name": files.name}
                self.touched = not before
                if self.touched:
                    self._write(status="running", reason="")
            except OSError as error:
                raise ConfigError(
                    f"storage_path: cannot write to {files}: {error}. Choose another path."
                ) from None
            undo.pop_all()
        threading.Thread(target=self._watch, name="raytrainer-stop", daemon=True).start()

    @property
    def lost(self) -> str:
        """Why this driver may no longer write to the run, if so."""
        return self._claim.lost_reason

    def start(self) -> None:
        self.touched = True
        self._document.pop("failed_in_code", None)
        with wrap_storage_errors(self.files, "write to"):
            self._write(status="running", reason="")

    def learn(self, settings: dict[str, Any]) -> None:
        """More of this call's settings, for `describe`."""
        known = self._news.get("settings", self._document["settings"])
        self._news = self._news | {"settings": known | redact_all(settings)}

    def describe(self) -> None:
        """This call has trained, so what it was given is now true of the run."""
        news, self._news = self._news, {}
        if any(self._document.get(key) != value for key, value in news.items()) and not self.lost:
            with wrap_storage_errors(self.files, "write to"):
                self._write(**news)

    def end(self, status: str, reason: str, **more: int) -> None:
        if self.touched and not self.lost:
            with wrap_storage_errors(self.files, "write to"):
                self._write(status=status, reason=redact(reason)[: validation.TEXT_LENGTH], **more)

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError, CheckpointError):
            if self.touched and not self.lost:
                _drop_requests(self.files)
                if run_id := self.files.read_json(layout.MLFLOW).get("run_id"):
                    self._write(mlflow_run_id=run_id)
        self._claim.release()

    def _write(self, **changes: Any) -> None:
        self._document |= {**changes, "updated": time.time()}
        self.files.write_json(layout.RUN, self._document)

    def _watch(self) -> None:
        while not self._released.wait(_STOP_POLL_SECONDS):
            with contextlib.suppress(OSError, CheckpointError):
                if request := self.files.read_json(layout.STOP):
                    self.stop_reason = str(request.get("reason"))
                request = self.files.read_json(layout.PROFILE_REQUEST)  # Worker 0 removes it.
                key, steps = str(request.get("id")), request.get("steps")
                self.trace = TraceRequest(key, steps) if isinstance(steps, int) else None


def _drop_requests(run: Files) -> None:
    run.remove(layout.STOP)
    run.remove(layout.PROFILE_REQUEST)


@functools.cache
def _versions() -> dict[str, str]:
    """Return the versions of Python and the main packages. Parsing their metadata is slow."""
    versions = {"python": platform.python_version()}
    for package in ("raytrainer", "torch", "ray", "mlflow"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _provenance() -> dict[str, Any]:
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
