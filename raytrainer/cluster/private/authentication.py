"""Token authentication for a private Ray, in the versions where it is not the default."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import secrets
from collections.abc import Iterator

from raytrainer.machine import imported_module

_DEFAULT_SINCE = (2, 61)


@contextlib.contextmanager
def requiring_token() -> Iterator[None]:
    """Make a Ray that is started or joined inside the block use a token, unless the user chose.

    A new token stays in the environment, since these versions write a file that all can read.
    """
    version = tuple(map(int, importlib.metadata.version("ray").split(".")[:2]))
    if version >= _DEFAULT_SINCE or "RAY_AUTH_MODE" in os.environ:
        yield
        return
    variables = {"RAY_AUTH_MODE": "token"}
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ.update(variables)
    try:
        _reread_environment()
        yield
    finally:
        os.environ.pop("RAY_AUTH_MODE", None)
        _reread_environment()  # While the mode is on, Ray aborts the process if it has no token.
        for name in variables:
            os.environ.pop(name, None)


def _reread_environment() -> None:
    """Ray caches the mode and the token, once it is imported."""
    if (raylet := imported_module("ray._raylet")) is not None:
        raylet.Config.initialize("")
        raylet.AuthenticationTokenLoader.instance().reset_cache()
