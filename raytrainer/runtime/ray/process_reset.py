"""Resets an actor's process between jobs, so that no job sees what an earlier one did."""

from __future__ import annotations

import os
import sys
import traceback

from raytrainer.utils.machine import is_user_file


class ProcessSnapshot:
    """Records the environment, `sys.path` and imported modules, to restore them later."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self._has_unloaded = False
        self._path, self._packages = list(sys.path), set(sys.modules)

    def restore(self, *, modules: bool) -> None:
        """Restore the recorded environment and `sys.path`.

        If `modules` is true, also unload the user's modules that were imported since the snapshot.
        """
        for name in os.environ.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment)
        sys.path[:] = self._path
        if modules:
            self._unload_user_modules()

    def is_reimport_error(self, error: BaseException | None) -> bool:
        """Return whether `error` may come from a module that cannot be imported twice."""
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        return self._has_unloaded and any(frame.f_code.co_name == "<module>" for frame, _ in frames)

    def _unload_user_modules(self) -> None:
        """Unload the user's modules, so that they are imported anew. Installed ones stay."""
        package_of_module = {name: name.partition(".")[0] for name in sys.modules.copy()}
        user_packages = {
            package
            for package in set(package_of_module.values()) - self._packages
            if _is_user_package(package)
        }
        for name, package in package_of_module.items():
            if package in user_packages:
                del sys.modules[name]
                self._has_unloaded = True


def _is_user_package(package: str) -> bool:
    """Return whether an imported package is the user's code, not an installed library."""
    spec = getattr(sys.modules.get(package), "__dict__", {}).get("__spec__")
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    return any(map(is_user_file, places))
