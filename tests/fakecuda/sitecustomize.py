"""Installs the simulated GPUs when a process imports torch. Python runs this file at startup."""

import ctypes
import importlib.util
import json
import os
import sys


class AroundTorch:
    """An import hook that loads the native shim before torch, and `fakecuda` after it."""

    def find_spec(self, name, *_):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # Some libraries only check that torch exists.
        execute = spec.loader.exec_module

        def execute_between(module):
            ctypes.CDLL(os.environ["FAKECUDA_SHIM"])  # torch asks only once whether it has CUDA.
            execute(module)
            importlib.import_module("fakecuda")

        spec.loader.exec_module = execute_between
        return spec


if "FAKECUDA" in os.environ:
    os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"GPU": int(os.environ["FAKECUDA"])})
    sys.meta_path.insert(0, AroundTorch())
