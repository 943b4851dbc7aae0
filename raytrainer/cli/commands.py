"""Defines the commands `ls`, `show`, `compare`, `watch`, `stop`, `profile` and `sync`."""

from __future__ import annotations

import contextlib
import time
import uuid
from typing import Annotated, Any

import typer

from raytrainer.checkpoint.store import checkpoint_folder
from raytrainer.cli import comparison
from raytrainer.cli.common import (
    AsJson,
    RunPath,
    open_storage,
    print_json,
    print_text,
    resolve_folder,
    resolve_run,
)
from raytrainer.control.coordinator import PROFILE_FAILED_PREFIX
from raytrainer.control.early_stopping import SPLITS
from raytrainer.errors import ConfigError, RaytrainerError
from raytrainer.run import (
    Run,
    folder_of,
    list_runs,
    read_run_metadata,
    read_run_status,
    write_stop_request,
)
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.storage.lock import is_run_locked
from raytrainer.text import format_number, format_table, one_line, plural
from raytrainer.tracking.run_status import RunStatus
from raytrainer.ui import factory, formatting

_TRACE_SECONDS = 60.0  # How long to wait for the other workers' traces after the first.


def ls(
    storage: Annotated[str, typer.Argument(help="A folder or URI of runs.")] = "runs",
    as_json: AsJson = False,
) -> None:
    """List the runs, oldest first. A sweep's trials are listed under its name."""
    files = open_storage(storage)
    if not files.exists():
        raise ConfigError(f"{files} does not exist")
    runs = [(run.name, run) for run in list_runs(files)]
    for name in files.list_folders():
        if (files / name).exists(layout.SWEEP):
            runs += [(f"{name}/{run.name}", run) for run in list_runs(files / name)]
    entries = sorted(
        (_listing_entry(*pair) for pair in runs), key=lambda entry: entry["created"] or 0
    )
    if as_json:
        print_json(entries)
    elif entries:
        titles = ["NAME", "STATUS", "STEPS", "EPOCH", "TRAIN LOSS", "VALID LOSS", "UPDATED"]
        print_text("\n".join(format_table([titles, *map(_listing_row, entries)], left=2)))
    else:
        print_text(f"There are no runs in {files}")


def show(path: RunPath, as_json: AsJson = False) -> None:
    """Print a run's status, metrics and checkpoints, or a sweep's trials."""
    if (files := resolve_folder(path)).exists(layout.SWEEP):
        _show_sweep(files, as_json)
        return
    run = resolve_run(path)
    if as_json:
        print_json(_run_document(run))
        return
    saved = [f"  step {c.step:,}, epoch {c.epoch}: {checkpoint_folder(c)}" for c in run.checkpoints]
    print_text("\n".join([run.summary(), "", "Checkpoints:" if saved else "No checkpoint", *saved]))
    if traceback := _failure_traceback(read_run_status(run)):
        print_text(f"\n{traceback}")


def compare(
    paths: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs or sweeps.")],
    metric: Annotated[
        str | None, typer.Option(help="The metric to rank by. Default: the monitored one.")
    ] = None,
    mode: Annotated[
        str | None, typer.Option(help="min or max. Default: inferred from the runs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Rank runs or a sweep's trials, and show their differing settings and their curves."""
    runs: dict[str, Run] = {}
    for path in paths:
        is_sweep = (files := resolve_folder(path)).exists(layout.SWEEP)
        runs |= {
            run.path: run for run in (_read_trials(files) if is_sweep else [resolve_run(path)])
        }
    if not runs:
        raise ConfigError(f"{', '.join(paths)} has no trial yet")
    ranked = comparison.RunComparison(list(runs.values()), metric, mode)
    if as_json:
        print_json(ranked.to_json())
    else:
        ranked.print()


def watch(path: RunPath) -> None:
    """Show a live dashboard of a run. Without a terminal, print its progress until it ends."""
    run = resolve_run(path)
    if factory.can_draw() and factory.has_keyboard():
        from raytrainer.ui.dashboard import RunWatcher

        RunWatcher(run).follow()
    else:
        from raytrainer.ui.plain import follow_run

        follow_run(run)
    print_text(run.summary())


def _read_trials(sweep: Files) -> list[Run]:
    """Return the runs of a sweep's trials, or raise if the sweep's stored format is unsupported."""
    layout.check_format(sweep.read_json(layout.SWEEP), sweep)
    return list_runs(sweep)


def _show_sweep(files: Files, as_json: bool) -> None:
    """Print whether a sweep is running, and its trials from best to worst."""
    ranked = comparison.RunComparison(_read_trials(files), metric=None, mode=None, lenient=True)
    trials, running = ranked.to_json(), is_run_locked(files)
    if as_json:
        about = {"name": files.name, "path": str(files), "running": running}
        print_json(about | {"metric": ranked.monitor and ranked.monitor.metric, "trials": trials})
        return
    state = ", running" if running else ""
    print_text(one_line(f"{files.name}: a sweep of {plural(len(trials), 'trial')}{state}"))
    if trials:
        ranked.print()


def _run_document(run: Run) -> dict[str, Any]:
    """Return what `show --json` prints for a run."""
    metadata, live = read_run_metadata(folder_of(run)), read_run_status(run)
    return {
        **{key: metadata.get(key) for key in ("settings", "params", "versions", "git_commit")},
        "name": run.name,
        "path": str(folder_of(run)),
        "status": live.status,
        "reason": live.reason,
        "traceback": _failure_traceback(live),
        "steps": live.step,
        "mlflow_run_id": run.mlflow_run_id,
        "history": run.history,
        "checkpoints": [
            {
                "step": checkpoint.step,
                "epoch": checkpoint.epoch,
                "path": str(checkpoint_folder(checkpoint)),
            }
            for checkpoint in run.checkpoints
        ],
    }


def _failure_traceback(live: RunStatus) -> str | None:
    """Return the run's traceback if it has failed, and None otherwise."""
    return (live.traceback or None) if live.status == "failed" else None


def _listing_entry(name: str, run: Run) -> dict[str, Any]:
    """Return the fields that `ls` shows for a run. A damaged run gets the status "unreadable"."""
    entry = {"name": name, "path": str(folder_of(run)), "status": "unreadable"}
    try:
        metadata, live = read_run_metadata(folder_of(run)), read_run_status(run)
        losses = formatting.latest_by_split(live, run.history)["loss"]
    except RaytrainerError:
        unknown = ("steps", "epoch", "train_loss", "valid_loss", "created", "updated", "params")
        return entry | dict.fromkeys(unknown)
    return entry | {
        "status": live.status,
        "steps": live.step,
        "epoch": live.epoch,
        **{f"{split}_loss": losses.get(split) for split in SPLITS},
        "created": metadata["created"],
        "updated": max(metadata["updated"], live.heard),
        "params": metadata.get("params", {}),
    }


def _listing_row(entry: dict[str, Any]) -> list[str]:
    """Format a run's entry as the cells of one row of `ls`."""
    known = [one_line(entry["name"]), one_line(entry["status"])]
    if entry["created"] is None:
        return [*known, *["-"] * 5]
    losses = (format_number(entry[f"{split}_loss"]) for split in SPLITS)
    updated = formatting.format_age(time.time() - entry["updated"])
    return [*known, f"{entry['steps']:,}", str(entry["epoch"]), *losses, updated]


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
    """Send MLflow, W&B and metrics.csv what they miss of an ended run, such as after an outage."""
    from raytrainer.loggers.factory import stored_logger_factories
    from raytrainer.loggers.mlflow.logger import log_warning, sync_run

    run = resolve_run(path)
    if run.status == "running":
        raise ConfigError(f"{run.name} is running, and its loggers catch up by themselves")
    files, problems = folder_of(run), []
    metadata = read_run_metadata(files)
    if tracking_uri or "mlflow" in metadata or not metadata.keys() & {"wandb", "csv"}:
        try:
            mlflow_run_id = sync_run(files, tracking_uri)
            print_text(f"{run.name} is up to date in MLflow, as run {mlflow_run_id}")
        except ConfigError as error:
            problems.append(str(error))
    for make_logger in stored_logger_factories(metadata):
        with contextlib.closing(make_logger(files, log_warning)) as logger:
            try:
                logger.catch_up(running=False)
                print_text(f"{run.name} is up to date in {logger.name}")
            except Exception as error:
                problems.append(f"Cannot send {files} to {logger.name}: {error}")
    if problems:
        raise ConfigError("\n".join(problems))


def _trace_failures(run: Run) -> set[tuple[float, str]]:
    """Return the time and text of each message in which the run says that profiling failed."""
    notices = read_run_status(run).notices
    return {(when, text) for when, _, text in notices if text.startswith(PROFILE_FAILED_PREFIX)}
