"""Python imports this as it starts. Processes that never import torch stay as light as they are."""

import ctypes
import importlib.util
import json
import os
import sys


class AroundTorch:
    def find_spec(self, name, *_):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # Some libraries only look whether torch is there.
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
