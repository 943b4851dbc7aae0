"""`MLflow(log_model=True)`."""

from __future__ import annotations

import os
import tempfile
from typing import Any

from raytrainer.loggers.mlflow.client import Client
from raytrainer.loggers.mlflow.settings import MLflow


def log_model(settings: MLflow, run_id: str, model: Any) -> None:
    """Store `model` as `runs:/<run_id>/model`."""
    client = Client(settings)
    import mlflow.pytorch
    import torch

    with tempfile.TemporaryDirectory() as scratch:
        folder = os.path.join(scratch, "model")
        # The default format needs an example input, and a model that can be exported. Without
        # the requirements given, MLflow would load the model in a new process to infer them.
        mlflow.pytorch.save_model(
            model,
            folder,
            serialization_format="pickle",
            pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}", "cloudpickle"],
        )
        client.api.log_artifacts(run_id, folder, "model")
