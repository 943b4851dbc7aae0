"""Lets Ray Tune unpickle a sweep that an earlier release stored.

Tune's `tuner.pkl` refers to our callback class by its module and name.
"""

from __future__ import annotations

import sys
from types import ModuleType

from raytrainer.tuning.callback import SweepCallback

# This maps each module to the names in it that stored sweeps refer to, and their classes.
_OLD_NAMES = {"raytrainer.tuning.usher": {"Hooks": SweepCallback}}


def register_old_names() -> None:
    """Make moved classes importable by their former names, so that older sweeps unpickle."""
    for module_name, members in _OLD_NAMES.items():
        module = ModuleType(module_name)
        vars(module).update(members)
        sys.modules.setdefault(module_name, module)
