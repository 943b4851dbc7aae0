"""Hands a starting Python over to the fork server. Python imports this file before any script."""

import os
import sys
from importlib.machinery import PathFinder


def _run_hidden_sitecustomize():
    """Run the next `sitecustomize` on the path, such as that of the simulated GPUs."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    if spec := PathFinder.find_spec("sitecustomize", later):
        exec(spec.loader.get_code("sitecustomize"), {"__name__": __name__, "__file__": spec.origin})


_run_hidden_sitecustomize()
if "FORK_SERVER" in os.environ:
    import fork_client

    fork_client.hand_over()
