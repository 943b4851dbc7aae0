"""Set a run's damaged `job.json` aside, or refuse to resume the run without it.

This is apart from `run_repair.py`, which the metrics actor imports, because it needs torch.
"""

from __future__ import annotations

from functools import partial

from raytrainer.checkpoint.store import CheckpointStore
from raytrainer.errors import ConfigError
from raytrainer.identity.facts import are_valid_facts
from raytrainer.identity.settings import is_valid_log
from raytrainer.runtime.run_repair import find_damage, set_aside
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files


def repair_identity(run: Files, accepts_changes: bool) -> list[str]:
    """Set a damaged `job.json` aside, and return what to tell the user.

    Raises:
        ConfigError: The run has a result, which may be another job's, and the user has not asked
            to go on whatever has changed.
    """
    if not (error := find_damage(partial(_read_identity, run))):
        return []
    if not accepts_changes and (CheckpointStore(run).folders() or _has_steps(run)):
        raise ConfigError(
            f"{error}. Without it, nothing shows that the run {run.name!r} is this job's. If it "
            'is, pass if_exists="resume". Otherwise choose a new name, or pass if_exists="restart".'
        )
    note = f"{error}. {set_aside(run, layout.JOB)}. The run is taken to be this job's."
    run.remove(layout.JOB)
    return [note]


def _read_identity(run: Files) -> None:
    """Read the run's `job.json`, if any, and raise `DamagedError` if it is malformed."""
    if run.exists(layout.JOB):
        document = run.read_json(layout.JOB)
        if (type(document.get("identity")), type(document.get("settings"))) != (dict, list):
            raise DamagedError(f"{run / layout.JOB} is damaged: it lacks an identity or settings")
        parts = document["identity"].values()
        if not (all(map(are_valid_facts, parts)) and is_valid_log(document["settings"])):
            raise DamagedError(f"{run / layout.JOB} is damaged: a value is of the wrong kind")


def _has_steps(run: Files) -> bool:
    """Return whether `run.json` is readable and records at least one step."""
    try:
        return bool(layout.read_run(run).get("steps"))
    except DamagedError:
        return False
