"""`MLflow(log_model=True)`."""

from __future__ import annotations

import inspect
import os
import tempfile
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from raytrainer.errors import ConfigError
from raytrainer.loggers.mlflow.client import MLflowClient
from raytrainer.loggers.mlflow.code import copy_code
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.loggers.mlflow.mirror import warn_here
from raytrainer.redaction import secrets_in


def log_model(destination: MLflowDestination, run_id: str, model: Any) -> None:
    """Store `model` as `runs:/<run_id>/model`."""
    client = MLflowClient(destination, warn_here)
    import mlflow.pytorch
    import torch

    with tempfile.TemporaryDirectory() as scratch:
        folder, save = os.path.join(scratch, "model"), mlflow.pytorch.save_model
        # Where there is a choice of format, the default needs an example input, and a model that
        # can be exported.
        chooses = "serialization_format" in inspect.signature(save).parameters
        options: dict[str, Any] = {"serialization_format": "pickle"} if chooses else {}
        save(
            model,
            folder,
            code_paths=copy_code(model, os.path.join(scratch, "code")) or None,
            # Without these, MLflow would load the model in a new process to infer them.
            pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}", "cloudpickle"],
            **options,
        )
        _refuse_secrets(Path(folder))
        client.api.log_artifacts(run_id, folder, "model")


def _refuse_secrets(folder: Path) -> None:
    """The model is pickled with all of its attributes, and its modules' source goes with it."""
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
                if secrets_in(data):
                    raise ConfigError(
                        f"its file {path.relative_to(folder)} would hold a secret. Keep that out "
                        "of the model's attributes and source."
                    )
