"""The command line. It works through storage alone, and never imports torch or Ray."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from dataclasses import replace
from typing import Annotated, Any, NoReturn

import typer

from raytrainer import __version__
from raytrainer.checkpoint.store import files_of
from raytrainer.errors import ConfigError, RaytrainerError
from raytrainer.record.summary import columns, number
from raytrainer.redaction import redact
from raytrainer.run import Run, ask_to_stop, folder_of, read_about, read_live, runs_in
from raytrainer.storage import layout
from raytrainer.storage.claim import is_claimed
from raytrainer.storage.files import Files
from raytrainer.text import one_line, printable
from raytrainer.ui import choose, words
from raytrainer.ui.display import say

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI.")]

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, name="raytrainer"
)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """See and steer training runs, from any machine that can read their storage."""
    if context.invoked_subcommand is None:
        _print(__version__ if version else context.get_help())


@app.command()
def ls(storage: Annotated[str, typer.Argument(help="A folder or URI of runs.")] = "runs") -> None:
    """List the runs, oldest first. A sweep's trials are listed under its name."""
    files = _files(storage)
    if not files.exists():
        raise ConfigError(f"{files} does not exist")
    found = [(run.name, run) for run in runs_in(files)]
    for name in files.folders():
        if (files / name).exists(layout.SWEEP):
            found += [(f"{name}/{run.name}", run) for run in runs_in(files / name)]
    if not found:
        _print(f"There are no runs in {files}")
        return
    rows = [row for _, row in sorted(_row(name, run) for name, run in found)]
    titles = ["NAME", "STATUS", "STEPS", "EPOCH", "TRAIN LOSS", "VALID LOSS", "UPDATED"]
    _print("\n".join(columns([titles, *rows], left=2)))


@app.command()
def show(
    path: RunPath,
    as_json: Annotated[bool, typer.Option("--json", help="For programs to read.")] = False,
) -> None:
    """Print a run's status, metrics and checkpoints."""
    run = _open(path)
    if not as_json:
        kept = [
            f"  step {each.step:,}, epoch {each.epoch}: {files_of(each)}"
            for each in run.checkpoints
        ]
        _print("\n".join([run.summary(), "", "Checkpoints:" if kept else "No checkpoint", *kept]))
        return
    about, live = read_about(folder_of(run)), read_live(run)
    document = {
        **{key: about.get(key) for key in ("settings", "params", "versions", "git_commit")},
        "name": run.name,
        "path": str(folder_of(run)),
        "status": live.status,
        "reason": live.reason,
        "steps": live.step,
        "mlflow_run_id": run.mlflow_run_id,
        "history": run.history,
        "checkpoints": [
            {"step": each.step, "epoch": each.epoch, "path": str(files_of(each))}
            for each in run.checkpoints
        ],
    }
    say(json.dumps(_strict(document), indent=2), sys.stdout)


@app.command()
def watch(path: RunPath) -> None:
    """Open the dashboard. Without a terminal, print plain lines until the run ends."""
    run = _open(path)
    if choose.can_draw() and choose.has_keyboard():
        from raytrainer.ui.watch import Watch

        Watch(run).follow()
    else:
        from raytrainer.ui.plain import follow

        follow(run)
    _print(run.summary())


@app.command()
def stop(
    path: RunPath,
    wait: Annotated[bool, typer.Option(help="Return once it has saved and ended.")] = True,
) -> None:
    """Have a run, or a sweep, save and stop."""
    files = _files(path)
    is_sweep = files.exists(layout.SWEEP)
    run = Run(files) if is_sweep else _open(path)
    if not is_claimed(files):
        raise ConfigError(f"{run.name} is not running" + ("" if is_sweep else f": {run.status}"))
    # A resumed run keeps its old status while its workers start.
    by_claim = is_sweep or run.status != "running"
    ask_to_stop(run, "raytrainer stop")
    while wait and (is_claimed(files) if by_claim else run.status == "running"):
        time.sleep(0.1)
    if not wait or is_sweep:
        _print(f"{run.name} {'has stopped' if wait else 'was asked to stop'}")
    elif run.status in ("crashed", "failed"):
        raise ConfigError(f"{run.name} has {run.status} instead of stopping. {run.reason}")
    else:
        kept = run.checkpoints
        saved = f"saved at step {kept[-1].step:,}" if kept else "without a checkpoint"
        _print(f"{run.name}: {run.status}, {saved}")


@app.command()
def sync(
    path: RunPath,
    tracking_uri: Annotated[str | None, typer.Option(help="Else the run's own.")] = None,
) -> None:
    """Send MLflow whatever it has missed of a run."""
    from raytrainer.loggers.mlflow.mirror import sync as send

    run = _open(path)
    if run.status == "running":
        raise ConfigError(f"{run.name} is running, and catches up with MLflow by itself")
    _print(f"{run.name} is up to date in MLflow, as run {send(folder_of(run), tracking_uri)}")


def main() -> NoReturn:
    try:
        sys.exit(app(standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except (RaytrainerError, OSError) as error:
        _fail(str(error), 1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export its usage errors.
            raise
        _fail(f"{error.format_message()} See raytrainer --help.", 2)


def _fail(message: str, code: int) -> NoReturn:
    say(f"raytrainer: {one_line(redact(message))}", sys.stderr)
    sys.exit(code)


def _print(text: str) -> None:
    say(printable(text), sys.stdout)


def _files(path: str) -> Files:
    return replace(Files.at(path), patience=2.0)


def _open(path: str) -> Run:
    files = _files(path)
    if not files.exists() and os.sep not in path and _files("runs").exists(path):
        files = _files("runs") / path  # A name as `ls` prints it.
    run = Run(files)
    read_about(folder_of(run))
    return run


def _row(name: str, run: Run) -> tuple[float, list[str]]:
    """One damaged run must not hide the others."""
    try:
        about, live = read_about(folder_of(run)), read_live(run)
        losses = words.latest(live, run.history)["loss"]
    except RaytrainerError:
        return 0.0, [one_line(name), "unreadable", *["-"] * 5]
    updated = words.ago(time.time() - max(about["updated"], live.heard))
    values = [f"{live.step:,}", str(live.epoch), *(number(losses.get(s)) for s in words.SPLITS)]
    return about["created"], [one_line(name), one_line(live.status), *values, updated]


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
