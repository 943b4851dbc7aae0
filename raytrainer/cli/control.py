"""The commands that act on a run."""

from __future__ import annotations

import time
import uuid
from typing import Annotated

import typer

from raytrainer.cli.common import RunPath, folder_at, run_at, tell
from raytrainer.control.coordinator import TRACE_FAILED
from raytrainer.errors import ConfigError
from raytrainer.run import Run, ask_to_stop, folder_of, read_live
from raytrainer.storage import layout
from raytrainer.storage.files import naming
from raytrainer.storage.lock import is_claimed

_TRACE_SECONDS = 60.0  # For the other workers' traces, once one is there.


def stop(
    path: RunPath,
    wait: Annotated[bool, typer.Option(help="Return once it has saved and ended.")] = True,
) -> None:
    """Have a run, or a sweep, save and stop."""
    files = folder_at(path)
    is_sweep = files.exists(layout.SWEEP)
    run = Run(files) if is_sweep else run_at(path)
    if not is_claimed(files):
        raise ConfigError(f"{run.name} is not running" + ("" if is_sweep else f": {run.status}"))
    # A resumed run keeps its old status while its workers start.
    by_claim = is_sweep or run.status != "running"
    ask_to_stop(run, "raytrainer stop")
    while wait and (is_claimed(files) if by_claim else run.status == "running"):
        time.sleep(0.1)
    if not wait or is_sweep:
        tell(f"{run.name} {'has stopped' if wait else 'was asked to stop'}")
    elif run.status in ("crashed", "failed"):
        raise ConfigError(f"{run.name} has {run.status} instead of stopping. {run.reason}")
    else:
        kept = run.checkpoints
        saved = f"saved at step {kept[-1].step:,}" if kept else "without a checkpoint"
        tell(f"{run.name}: {run.status}, {saved}")


def profile(
    path: RunPath,
    steps: Annotated[int, typer.Option(min=1, help="How many.")] = 5,
    wait: Annotated[bool, typer.Option(help="Return once the traces are stored.")] = True,
) -> None:
    """Have each worker of a live run trace its next steps."""
    files = folder_of(run := run_at(path))
    if not is_claimed(files):
        raise ConfigError(f"{run.name} is not running: {run.status}")
    before, failed = set(files.names(layout.PROFILES)), _failures(run)
    with naming(files, "write to"):
        files.write_json(layout.PROFILE_REQUEST, {"id": uuid.uuid4().hex, "steps": steps})
    if not wait:
        tell(f"{run.name} was asked for traces. They will be in {files / layout.PROFILES}")
        return
    found: list[str] = []
    deadline, over = float("inf"), False
    while not over and len(found) < max(read_live(run).world_size, 1):
        time.sleep(0.5)
        over = not is_claimed(files) or time.monotonic() > deadline
        names = files.names(layout.PROFILES)
        if found := [n for n in names if n not in before and not n.startswith(".")]:
            deadline = min(deadline, time.monotonic() + _TRACE_SECONDS)
        elif failures := _failures(run) - failed:
            raise ConfigError(max(failures)[1])
    if not found:
        raise ConfigError(f"{run.name} has ended without a trace: {run.status}")
    tell("\n".join(str(files / layout.PROFILES / name) for name in found))


def sync(
    path: RunPath,
    tracking_uri: Annotated[str | None, typer.Option(help="Else the run's own.")] = None,
) -> None:
    """Send MLflow whatever it has missed of a run."""
    from raytrainer.loggers.mlflow.logger import sync as send

    run = run_at(path)
    if run.status == "running":
        raise ConfigError(f"{run.name} is running, and catches up with MLflow by itself")
    tell(f"{run.name} is up to date in MLflow, as run {send(folder_of(run), tracking_uri)}")


def _failures(run: Run) -> set[tuple[float, str]]:
    notices = read_live(run).notices
    return {(when, text) for when, _, text in notices if text.startswith(TRACE_FAILED)}
