"""Makes a trainer's workers threads of this process, unless a test asks for `ray_workers`."""

import functools
import gc
import importlib.metadata
import os

import pytest

_cached_version = functools.cache(importlib.metadata.version)


@pytest.fixture
def ray_workers():
    """Give this test's `trainer` real worker processes on Ray."""


@pytest.fixture
def trainer(trainer, request, tmp_path):
    """Build a quiet trainer that stores its runs in `tmp_path / "runs"`."""
    if "ray_workers" in request.fixturenames:
        return trainer
    import raytrainer as rt

    request.getfixturevalue("_thread_workers")

    def build(**settings):
        quiet = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none"}
        if settings.get("workers"):
            quiet["threads"] = 1
        return rt.Trainer(**{"storage_path": tmp_path / "runs", **quiet, **settings})

    return build


@pytest.fixture
def _thread_workers(_frozen_parameters):
    """Install the back end on threads, and drop the fixed costs of a call that no test observes."""
    import thread_backend
    from torch import nn

    from raytrainer.runtime import builder

    def existing_parameters():
        return _frozen_parameters + [
            each for each in gc.get_objects() if type(each) is nn.Parameter
        ]

    with pytest.MonkeyPatch.context() as patch:  # A test may undo its own `monkeypatch`.
        thread_backend.install(patch)
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(importlib.metadata, "version", _cached_version)
        patch.setattr(builder, "existing_parameters", existing_parameters)
        yield


@pytest.fixture(scope="session")
def _frozen_parameters():
    """Hide all that is imported from the garbage collector. Return the parameters among it.

    Otherwise each full collection, and each worker that FSDP builds, walks all of torch.
    """
    import thread_backend  # noqa: F401
    import torch._dynamo  # noqa: F401 - the first optimizer would import it.

    from raytrainer.runtime.builder import existing_parameters

    parameters = existing_parameters()
    gc.freeze()
    return parameters
