"""The names in a run's folder, and the version of its format."""

from __future__ import annotations

import time
import uuid
from typing import Any

from raytrainer.errors import CheckpointError
from raytrainer.redaction import secrets_in
from raytrainer.storage.files import Files
from raytrainer.utils import validation

FORMAT = 3

RUN = "run.json"
SWEEP = "sweep.json"
JOB = "job.json"
PREDICTIONS = "_progress.json"  # Readers of Parquet pass over a name with an underscore.
STOP = "stop.json"
PROFILE_REQUEST = "profile.json"
PROFILES = "profiles"
LOG = "experiment.log"
CHECKPOINTS = "checkpoints"
HISTORY = "metrics/history.jsonl"
LIVE = "metrics/live.json"
CUTS = "metrics/cuts.json"
STEPS = "metrics/steps"
SYSTEM = "metrics/system"
VALUES = "metrics/values"
HYPERPARAMETERS = "metrics/hyperparameters"
MEDIA_INDEX = "metrics/media"
MEDIA = "media"
MLFLOW = "metrics/mlflow.json"
TENSORBOARD = "tensorboard"
TENSORBOARD_CURSOR = "tensorboard/cursor.json"
DAMAGED = "damaged"


class NewerFormatError(CheckpointError):
    """Unlike damage, this must never make us fall back to an older checkpoint."""


def check_format(document: dict[str, Any], where: Files) -> None:
    version = document.get("format")
    if not isinstance(version, int):
        raise CheckpointError(f"{where} was not written by raytrainer: it has no format version")
    if version > FORMAT:
        raise NewerFormatError(
            f"{where} has format {version}, and this raytrainer reads up to {FORMAT}. "
            "Upgrade raytrainer to open it."
        )


def read_run(files: Files) -> dict[str, Any]:
    """The contents of `run.json`; empty for a run that does not exist yet."""
    document = files.read_json(RUN)
    if document:
        check_format(document, files / RUN)
    return document


def check_name(name: Any) -> None:
    validation.instance("name", name, str, "a string")
    if not name.isprintable() or name.strip() in ("", ".", "..") or {"/", "\\"} & set(name):
        validation.refuse(
            "name", name, "use one folder's name, without slashes or control characters"
        )
    if len(name.encode()) > 200:
        validation.refuse("name", name, "use at most 200 bytes")
    if secrets_in(name.encode()):
        validation.refuse("name", name, "it would be a folder's name, and holds a secret")


def pace(age: float, least: float, most: float) -> float:
    """Seconds between two writes of a remote file. A versioned bucket keeps every one of them."""
    return min(max(age / 30, least), most)


def fresh_name(prefix: str = "run") -> str:
    return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
