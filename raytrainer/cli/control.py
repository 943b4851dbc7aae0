"""Defines the commands that act on a run: `stop`, `profile` and `sync`."""

from __future__ import annotations

import time
import uuid
from typing import Annotated

import typer

from raytrainer.cli.common import RunPath, print_text, resolve_folder, resolve_run
from raytrainer.control.coordinator import PROFILE_FAILED_PREFIX
from raytrainer.errors import ConfigError
from raytrainer.run import Run, folder_of, read_run_status, write_stop_request
from raytrainer.storage import layout
from raytrainer.storage.files import wrap_storage_errors
from raytrainer.storage.lock import is_run_locked

_TRACE_SECONDS = 60.0  # How long to wait for the other workers' traces after the first.


def stop(
    path: RunPath,
    wait: Annotated[bool, typer.Option(help="Wait until it has saved and ended.")] = True,
) -> None:
    """Ask a running run or sweep to save a checkpoint and stop."""
    files = resolve_folder(path)
    is_sweep = files.exists(layout.SWEEP)
    run = Run(files) if is_sweep else resolve_run(path)
    if not is_run_locked(files):
        raise ConfigError(f"{run.name} is not running" + ("" if is_sweep else f": {run.status}"))
    # A resumed run keeps its old status while its workers start.
    wait_for_lock = is_sweep or run.status != "running"
    write_stop_request(run, "raytrainer stop")
    while wait and (is_run_locked(files) if wait_for_lock else run.status == "running"):
        time.sleep(0.1)
    if not wait or is_sweep:
        print_text(f"{run.name} {'has stopped' if wait else 'was asked to stop'}")
    elif run.status in ("crashed", "failed"):
        raise ConfigError(f"{run.name} has {run.status} instead of stopping. {run.reason}")
    else:
        checkpoints = run.checkpoints
        saved = f"saved at step {checkpoints[-1].step:,}" if checkpoints else "without a checkpoint"
        print_text(f"{run.name}: {run.status}, {saved}")


def profile(
    path: RunPath,
    steps: Annotated[int, typer.Option(min=1, help="The number of steps to trace.")] = 5,
    wait: Annotated[bool, typer.Option(help="Wait until the traces are stored.")] = True,
) -> None:
    """Record a profiler trace of the next steps on each worker of a running run."""
    files = folder_of(run := resolve_run(path))
    if not is_run_locked(files):
        raise ConfigError(f"{run.name} is not running: {run.status}")
    old_traces, old_failures = set(files.list_names(layout.PROFILES)), _trace_failures(run)
    with wrap_storage_errors(files, "write to"):
        files.write_json(layout.PROFILE_REQUEST, {"id": uuid.uuid4().hex, "steps": steps})
    if not wait:
        print_text(f"{run.name} was asked for traces. They will be in {files / layout.PROFILES}")
        return
    traces: list[str] = []
    deadline, is_over = float("inf"), False
    while not is_over and len(traces) < max(read_run_status(run).world_size, 1):
        time.sleep(0.5)
        is_over = not is_run_locked(files) or time.monotonic() > deadline
        names = files.list_names(layout.PROFILES)
        if traces := [n for n in names if n not in old_traces and not n.startswith(".")]:
            deadline = min(deadline, time.monotonic() + _TRACE_SECONDS)
        elif failures := _trace_failures(run) - old_failures:
            raise ConfigError(max(failures)[1])
    if not traces:
        raise ConfigError(f"{run.name} has ended without a trace: {run.status}")
    print_text("\n".join(str(files / layout.PROFILES / name) for name in traces))


def sync(
    path: RunPath,
    tracking_uri: Annotated[
        str | None, typer.Option(help="The MLflow tracking URI. Default: the run's own.")
    ] = None,
) -> None:
    """Send MLflow whatever it is missing of a run that has ended."""
    from raytrainer.loggers.mlflow.logger import sync_run as send

    run = resolve_run(path)
    if run.status == "running":
        raise ConfigError(f"{run.name} is running, and catches up with MLflow by itself")
    print_text(f"{run.name} is up to date in MLflow, as run {send(folder_of(run), tracking_uri)}")


def _trace_failures(run: Run) -> set[tuple[float, str]]:
    """Return the time and text of each of the run's notices about a failed profile."""
    notices = read_run_status(run).notices
    return {(when, text) for when, _, text in notices if text.startswith(PROFILE_FAILED_PREFIX)}
