"""Tests that `keep_workers` reuses its processes, and that no call's state reaches the next.

The cases that need a new process are in tests/system/ray/test_kept_worker_replacement.py.
"""

import contextlib
import importlib
import os
import sys
import threading
from unittest import mock

import helpers
import numpy as np
import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from torch.backends import mha

import raytrainer as rt
from raytrainer.runtime.ray.driver_client import DriverClient
from raytrainer.runtime.ray.side_effects import SideEffectDetector


def test_smaller_call_uses_a_subset_of_the_kept_workers(on_workers):
    both = on_workers(os.getpid)
    with rt.keep_workers():
        assert on_workers(os.getpid, workers=1)[0] in both
    assert set(on_workers(os.getpid)) == set(both)


def test_user_module_is_imported_afresh_in_each_call(on_workers, user_module):
    text = "seen = []\ndef count():\n    seen.append(0)\n    return {} + len(seen)\n"
    before, mine = on_workers(os.getpid), user_module(text.format(0))
    assert on_workers(mine.count) == on_workers(mine.count) == [1, 1]
    assert on_workers(user_module(text.format(100)).count) == [101, 101]
    assert set(on_workers(os.getpid)) == set(before)


def test_logger_survives_opening_the_recorder_twice(trainer, monkeypatch, tmp_path):
    """This happens when the metrics actor restarts, and Ray repeats its calls in another order."""

    class Mine(helpers.Events):
        def close(self):
            helpers.Notes(tmp_path / "ends").add(len(self.of(rt.RunStarted)))

    open_once = DriverClient._open
    monkeypatch.setattr(
        DriverClient, "_open", lambda client: open_once(client) and open_once(client)
    )
    trainer(workers=1, loggers=[Mine()]).fit(helpers.learner(), helpers.loader())
    assert helpers.Notes(tmp_path / "ends").rows() == [(1,)]


def test_class_attributes_environment_and_path_are_reset_between_calls(on_workers):
    class Mine:
        pass

    def marked():
        inherited = hasattr(Mine, "mark") + ("MARK" in os.environ) + ("/mark" in sys.path)
        Mine.mark = os.environ["MARK"] = "1"
        sys.path.append("/mark")
        return inherited

    assert on_workers(marked) == on_workers(marked) == [0, 0]


def test_torch_settings_are_restored_without_a_new_process(on_workers):
    def switch():
        inherited = torch.get_autocast_dtype("cpu") == torch.float16
        inherited |= not (torch.is_autocast_cache_enabled() and mha.get_fastpath_enabled())
        torch.set_autocast_dtype("cpu", torch.float16)
        torch.set_autocast_cache_enabled(False)
        mha.set_fastpath_enabled(False)
        return inherited

    before = on_workers(os.getpid)
    assert on_workers(switch) == on_workers(switch) == [False, False]
    assert set(on_workers(os.getpid)) == set(before)


def _wait_in_a_thread(undo):
    thread = threading.Thread(target=lambda: done.wait())
    done = threading.Event()
    thread.start()
    undo.callback(thread.join)
    undo.callback(done.set)


def _import_and_patch(undo):
    undo.enter_context(mock.patch.dict(sys.modules))
    sys.modules.pop("colorsys", None)
    importlib.import_module("colorsys").rgb_to_hls = lambda *rgb: rgb


@pytest.mark.parametrize(
    "change",
    [
        lambda undo: undo.enter_context(mock.patch("torch.nn.Linear.forward", lambda _, x: x)),
        lambda undo: undo.enter_context(mock.patch("torch.nn.functional.relu", F.silu)),
        lambda undo: undo.enter_context(mock.patch("torch.relu", torch.tanh)),
        lambda undo: undo.enter_context(mock.patch("math.pi", 3.0)),
        lambda undo: undo.enter_context(np.errstate(all="raise")),
        lambda undo: undo.enter_context(torch.inference_mode()),
        lambda undo: undo.enter_context(torch.autograd.graph.save_on_cpu()),
        lambda undo: undo.enter_context(torch._dynamo.config.patch(suppress_errors=True)),
        _wait_in_a_thread,
        _import_and_patch,
    ],
    ids=[
        "method",
        "python function",
        "native function",
        "constant",
        "numpy errors",
        "inference mode",
        "saved tensor hooks",
        "dynamo config",
        "thread",
        "newly imported module",
    ],
)
def test_irreversible_side_effect_is_detected(change, monkeypatch):
    monkeypatch.setattr("raytrainer.runtime.ray.side_effects._INFRASTRUCTURE", {"raytrainer"})
    detector = SideEffectDetector()
    assert not detector.has_side_effects()
    with contextlib.ExitStack() as undo:
        change(undo)
        assert detector.has_side_effects()
