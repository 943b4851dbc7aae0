"""Defines the file names in a run's folder, and the version of the stored format."""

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
SETTINGS = "settings.yaml"
JOB = "job.json"
PREDICTIONS = "_progress.json"  # Parquet readers skip names that start with an underscore.
STOP = "stop.json"
PROFILE_REQUEST = "profile.json"
PROFILES = "profiles"
LOG = "experiment.log"
CHECKPOINTS = "checkpoints"
HISTORY = "metrics/history.jsonl"
LIVE = "metrics/live.json"
BATCH_SPLITS = "metrics/cuts.json"  # How the batches were split into microbatches.
STEPS = "metrics/steps"
SYSTEM = "metrics/system"
VALUES = "metrics/values"
HYPERPARAMETERS = "metrics/hyperparameters"
MEDIA_INDEX = "metrics/media"
MEDIA = "media"
MLFLOW = "metrics/mlflow.json"
TENSORBOARD = "tensorboard"
TENSORBOARD_CURSOR = "tensorboard/cursor.json"
WANDB = "wandb"
WANDB_JOURNAL = "metrics/wandb"
CSV = "metrics.csv"
DAMAGED = "damaged"


class NewerFormatError(CheckpointError):
    """Reports that a file was written in a newer format than this version reads.

    Unlike damage, this must never cause a fallback to an older checkpoint.
    """


def check_format(document: dict[str, Any], where: Files) -> None:
    """Raise `CheckpointError` unless this raytrainer can read a JSON file's `"format"` version."""
    version = document.get("format")
    if not isinstance(version, int):
        raise CheckpointError(f"{where} was not written by raytrainer: it has no format version")
    if version > FORMAT:
        raise NewerFormatError(
            f"{where} has format {version}, and this raytrainer reads up to {FORMAT}. "
            "Upgrade raytrainer to open it."
        )


def read_run(files: Files) -> dict[str, Any]:
    """Return the contents of `run.json`, or an empty dict if the run does not exist yet."""
    document = files.read_json(RUN)
    if document:
        check_format(document, files / RUN)
    return document


def check_name(name: Any) -> None:
    """Raise `ConfigError` unless `name` is safe to use as the name of a run's folder."""
    validation.check_instance("name", name, str, "a string")
    if not name.isprintable() or name.strip() in ("", ".", "..") or {"/", "\\"} & set(name):
        validation.refuse(
            "name", name, "use one folder's name, without slashes or control characters"
        )
    if len(name.encode()) > 200:
        validation.refuse("name", name, "use at most 200 bytes")
    if secrets_in(name.encode()):
        validation.refuse("name", name, "it would be a folder's name, and holds a secret")


def rewrite_interval(age: float, min_seconds: float, max_seconds: float) -> float:
    """Return the seconds to wait before rewriting a remote file, for a run `age` seconds old.

    The interval grows with the run's age, because a versioned bucket keeps a copy of every write.
    """
    return min(max(age / 30, min_seconds), max_seconds)


def generate_name(prefix: str = "run") -> str:
    """Return a new, unique name made of a prefix, the current time and a random suffix."""
    return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
