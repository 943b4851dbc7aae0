"""In the unit tests, a trainer's workers are threads of this process, unless a test asks for Ray."""

import os

import pytest


@pytest.fixture
def ray_workers():
    """Give this test's `trainer` real worker processes on Ray."""


@pytest.fixture
def trainer(trainer, request, tmp_path, monkeypatch):
    """Build a quiet trainer that stores its runs in `tmp_path / "runs"`, with workers on threads."""
    if "ray_workers" in request.fixturenames:
        return trainer
    import thread_backend

    import raytrainer as rt

    thread_backend.install(monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # No test outlives a power cut.

    def build(**settings):
        quiet = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none"}
        if settings.get("workers"):
            quiet["threads"] = 1
        return rt.Trainer(**{"storage_path": tmp_path / "runs", **quiet, **settings})

    return build
