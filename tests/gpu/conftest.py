"""Four warm workers with a GPU each. On a machine with fewer GPUs they share, still over NCCL."""

import os
from functools import partial
from pathlib import Path

import gpus
import kit
import pytest
import torch

import raytrainer as rt

WORKERS = 4


@pytest.fixture(scope="session", autouse=True)
def _gpus():
    if not torch.cuda.is_available():
        pytest.fail("torch finds no GPU. `make test-gpu` brings simulated ones.", pytrace=False)
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.device_count() < WORKERS and not gpus.SIMULATED:
            patch.setenv("PYTHONPATH", str(Path(__file__).with_name("apart")), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def warm_workers():
    """On a private Ray, where workers may share a GPU."""
    with rt.keep_workers():
        yield


@pytest.fixture
def pool(warm_workers):
    return kit.kept_pool(WORKERS, "cuda")


@pytest.fixture
def trainer(trainer):
    return partial(trainer, device="cuda", threads=1)
