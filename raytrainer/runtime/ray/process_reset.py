"""Puts an actor's process back as it began, so that no call sees what an earlier one did."""

from __future__ import annotations

import os
import sys
import traceback

from raytrainer.utils.machine import is_user_file


class ProcessSnapshot:
    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self._forgot = False
        self._path, self._packages = list(sys.path), set(sys.modules)

    def restore(self, *, modules: bool) -> None:
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)
        sys.path[:] = self._path
        if modules:
            self._forget_modules()

    def spoilt(self, error: BaseException | None) -> bool:
        """Whether `error` may be of a module that cannot be imported twice."""
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        return self._forgot and any(frame.f_code.co_name == "<module>" for frame, _ in frames)

    def _forget_modules(self) -> None:
        """The user's own will be imported anew. Installed ones stay."""
        new = {name: name.partition(".")[0] for name in sys.modules.copy()}
        own = {package for package in set(new.values()) - self._packages if _is_own(package)}
        for name, package in new.items():
            if package in own:
                del sys.modules[name]
                self._forgot = True


def _is_own(package: str) -> bool:
    spec = getattr(sys.modules.get(package), "__dict__", {}).get("__spec__")
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    return any(map(is_user_file, places))
