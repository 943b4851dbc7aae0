"""Four warm workers with a GPU each. On a machine with fewer GPUs they share, still over NCCL."""

import os
from functools import partial
from pathlib import Path

import gpus
import helpers
import pytest
import torch

WORKERS = 4


@pytest.fixture(scope="session", autouse=True)
def _gpus():
    if not torch.cuda.is_available():
        pytest.fail("torch finds no GPU. `make test-system` simulates some.", pytrace=False)
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.device_count() < WORKERS and not gpus.SIMULATED:
            patch.setenv("PYTHONPATH", str(Path(__file__).with_name("apart")), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def cluster():
    """None: the keeper starts a private Ray, where workers may share a GPU."""


@pytest.fixture
def warm_workers(keeper):
    return helpers.kept_pool(keeper, WORKERS, "cuda")


@pytest.fixture
def trainer(trainer):
    return partial(trainer, device="cuda", threads=1)
