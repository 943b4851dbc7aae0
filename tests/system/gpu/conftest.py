"""Provides four warm workers with a GPU each. With fewer GPUs they share, still over NCCL."""

import os
from functools import partial
from pathlib import Path

import gpus
import helpers
import pytest
import torch

WORKERS = 4


@pytest.fixture(scope="session", autouse=True)
def _require_gpus():
    if not torch.cuda.is_available():
        pytest.fail("torch finds no GPU. `make test-system` simulates some.", pytrace=False)
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.device_count() < WORKERS and not gpus.SIMULATED:
            startup = Path(__file__).with_name("shared_gpu")
            patch.setenv("PYTHONPATH", str(startup), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def cluster():
    """Start no Ray, so that `keep_workers` starts a private one, where workers may share a GPU."""


@pytest.fixture
def warm_workers(keeper):
    return helpers.kept_pool(keeper, WORKERS, "cuda")


@pytest.fixture
def trainer(trainer):
    return partial(trainer, device="cuda", threads=1)
