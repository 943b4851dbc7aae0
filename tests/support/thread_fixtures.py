"""Fixtures that run a trainer's workers as threads of the test process, without Ray.

A conftest.py imports all three, which overrides the `trainer` of tests/conftest.py in its folder.
"""

import functools
import gc
import importlib.metadata
import os

import pytest

_cached_version = functools.cache(importlib.metadata.version)


@pytest.fixture
def trainer(thread_workers, tmp_path):
    """Build a quiet trainer that stores its runs in `tmp_path / "runs"`."""
    import raytrainer as rt

    def build(**settings):
        quiet = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none"}
        if settings.get("workers"):
            quiet["threads"] = 1
        return rt.Trainer(**{"storage_path": tmp_path / "runs", **quiet, **settings})

    return build


@pytest.fixture
def thread_workers(frozen_parameters):
    """Install the back end on threads, and drop the fixed costs of a call that no test observes."""
    import thread_backend
    import torch
    from torch import nn

    from raytrainer.debug import isolation
    from raytrainer.runtime import builder

    def existing_parameters():
        return frozen_parameters + [obj for obj in gc.get_objects() if type(obj) is nn.Parameter]

    with pytest.MonkeyPatch.context() as patch:  # A test may undo its own `monkeypatch`.
        thread_backend.install(patch)
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(importlib.metadata, "version", _cached_version)
        patch.setattr(builder, "existing_parameters", existing_parameters)
        patch.setattr(isolation, "existing_parameters", existing_parameters)
        # Threads that probe losses together may restore each other's setting in the wrong order.
        with torch.compiler.set_stance("default"):
            yield


@pytest.fixture(scope="session")
def frozen_parameters():
    """Hide all that is imported from the garbage collector. Return the parameters among it.

    Otherwise each full collection, and each worker that FSDP builds, walks all of torch.
    """
    import thread_backend  # noqa: F401
    import torch._dynamo  # noqa: F401 - the first optimizer would import it.

    from raytrainer.runtime.builder import existing_parameters

    parameters = existing_parameters()
    gc.freeze()
    return parameters
