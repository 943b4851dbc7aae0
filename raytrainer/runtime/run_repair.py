"""Sets a run's damaged files aside, so that it can resume from its checkpoints."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from raytrainer.checkpoint.store import CheckpointStore
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files
from raytrainer.tracking import tables
from raytrainer.tracking.run_status import RunStatus
from raytrainer.tracking.step_tables import BatchSplitLog

# These sentences tell the user what follows from the loss of each file.
_CONSEQUENCES = {
    layout.RUN: "It is written anew, without the time at which the run began",
    layout.LIVE: "The warnings of earlier calls are missing",
    layout.MLFLOW: "MLflow is sent the whole run again",
    layout.TENSORBOARD_CURSOR: "TensorBoard's files are written anew",
    layout.HISTORY: "The history is rebuilt from the checkpoint, without its rows' times",
    layout.BATCH_SPLITS: "It is rebuilt from the checkpoint",
}
_ROW_DESCRIPTIONS = {
    layout.SYSTEM: "system readings",
    layout.VALUES: "logged numbers",
    layout.HYPERPARAMETERS: "learning rates for a replay",
    layout.MEDIA_INDEX: "names of images, histograms and texts",
}


def repair(run: Files) -> list[str]:
    """Move each damaged file of a run to its `damaged` folder, and return warnings for the user."""
    readers: dict[str, Callable[[], object]] = {n: partial(run.read_json, n) for n in _CONSEQUENCES}
    readers[layout.HISTORY] = partial(tables.read_history, run)
    readers[layout.LIVE] = partial(_check_status_file, run)
    readers[layout.BATCH_SPLITS] = partial(BatchSplitLog, run)
    notes = []
    for name, read in readers.items():
        if error := find_damage(read):
            notes.append(f"{error}. {back_up_damaged_file(run, name)}. {_CONSEQUENCES[name]}.")
            run.remove(name)
    return [*notes, *(note for folder in tables.SCHEMAS for note in _repair_table(run, folder))]


def _repair_table(run: Files, folder: str) -> Iterator[str]:
    """Replace a metrics table's damaged Parquet files with empty ones, and yield warnings."""
    numbers = tables.list_parts(run, folder)
    readers = [partial(tables.read_part, run, folder, number) for number in numbers]
    with ThreadPoolExecutor(8) as threads:
        contents = zip(numbers, threads.map(find_damage, readers), strict=True)
        damaged = {number: error for number, error in contents if error}
    moved_notes = {
        number: back_up_damaged_file(run, tables.part_path(folder, number)) for number in damaged
    }
    # A reader's offset may lie within the lost rows, so new rows go into a file of their own.
    following = [numbers[-1] + 1] if damaged and numbers[-1] in damaged else []
    for number in (*following, *damaged):
        tables.write_part(run, folder, number, tables.empty_table(folder))
    for number, error in damaged.items():
        gap = _describe_missing(run, folder, number) or "No row is missing"
        yield f"{error}. {moved_notes[number]}. {gap}."
    next_number = max(numbers, default=-1) + 1
    if (
        folder == layout.STEPS
        and not damaged
        and (missing := _describe_missing(run, folder, next_number))
    ):
        yield f"{run / folder} ends before the checkpoint. {missing}."


def _check_status_file(run: Files) -> None:
    """Read the run's live status file, and raise `DamagedError` if a value has a wrong type."""
    contents, blank = run.read_json(layout.LIVE), vars(RunStatus())
    kinds = {name: type(value) for name, value in blank.items() if value is not None}
    if not all(isinstance(contents.get(name, kind()), kind) for name, kind in kinds.items()):
        raise DamagedError(f"{run / layout.LIVE} is damaged: a value is of the wrong kind")


def _describe_missing(run: Files, folder: str, number: int) -> str:
    """Return a sentence for the user on what is lost without one Parquet file of a metrics table.

    `folder` names the table and `number` the file. The result is empty if nothing is lost.
    """
    if folder in _ROW_DESCRIPTIONS:
        return f"Its {_ROW_DESCRIPTIONS[folder]} are missing"
    first = tables.last_step(run, below=number) + 1
    later = tables.read_table(run, folder, (number + 1) * tables.ROWS_PER_FILE).table
    if later.num_rows:
        last = later["step"][0].as_py() - 1
    else:
        last = newest.step if (newest := CheckpointStore(run).newest()) else 0
    return f"The values of steps {first:,} to {last:,} are missing" if first <= last else ""


def find_damage(read: Callable[[], object]) -> str:
    """Call `read`, and return the message of its `DamagedError`, or an empty string."""
    try:
        read()
    except DamagedError as error:
        return str(error).rstrip(".")
    return ""


def back_up_damaged_file(run: Files, name: str) -> str:
    """Copy a file into the folder for damaged files, and return a sentence that says where."""
    aside = f"{layout.DAMAGED}/{time.time_ns() // 10**6}-{name.replace('/', '-')}"
    run.write(aside, run.read(name))
    return f"It is kept as {aside}"
