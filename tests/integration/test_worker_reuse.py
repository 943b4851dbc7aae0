"""Kept workers serve a call as new ones would."""

import contextlib
import importlib
import os
import shutil
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import helpers
import numpy as np
import psutil
import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from ray.train import ScalingConfig
from torch.backends import mha

import raytrainer as rt
from raytrainer.runtime.ray.driver_client import DriverClient
from raytrainer.runtime.ray.side_effects import SideEffectDetector


@pytest.fixture
def ask(trainer):
    """What `question()` gives on each worker of a fresh run."""

    def ask(question, workers=2, **settings):
        def step(model, batch):
            return rt.Output(torch.zeros(()), preds=torch.tensor([question()]))

        own = trainer(workers=workers, **settings)
        return own.predict(helpers.learner(step=step), helpers.loader(2, 2)).tolist()

    return ask


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes and imports a module of the user's."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(text):
        (tmp_path / "mine.py").write_text(text)
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    yield write
    del sys.modules["mine"]


def test_fewer_workers_are_the_first_of_those_kept(ask):
    both = ask(os.getpid)
    with rt.keep_workers():
        assert ask(os.getpid, workers=1)[0] in both
    assert set(ask(os.getpid)) == set(both)


def test_a_module_begins_anew_in_each_call_and_as_it_is_now_written(ask, module):
    text = "seen = []\ndef count():\n    seen.append(0)\n    return {} + len(seen)\n"
    before, mine = ask(os.getpid), module(text.format(0))
    assert ask(mine.count) == ask(mine.count) == [1, 1]
    assert ask(module(text.format(100)).count) == [101, 101]
    assert set(ask(os.getpid)) == set(before)


def test_a_module_that_cannot_be_imported_twice_gets_a_new_process(ask, module, monkeypatch):
    monkeypatch.setattr(os, "taken", False, raising=False)
    mine = module("import os\nassert not getattr(os, 'taken', 0)\nos.taken = 1\ndef f(): return 7")
    assert ask(mine.f, workers=1) == ask(mine.f, workers=1) == [7]


def test_a_loggers_module_that_cannot_be_imported_twice_works_too(
    trainer, module, monkeypatch, tmp_path
):
    monkeypatch.setattr(os, "taken", False, raising=False)
    mine = module(
        "import helpers, os\nassert not getattr(os, 'taken', 0)\nos.taken = 1\n"
        f"class Mine(helpers.Events):\n def close(self): helpers.Notes({str(tmp_path / 'ends')!r}).add(1)"
    )
    for _ in range(2):
        trainer(workers=1, loggers=[mine.Mine()]).fit(helpers.learner(), helpers.loader())
    assert len(helpers.Notes(tmp_path / "ends").rows()) == 2


def test_a_logger_lives_on_if_the_recording_is_opened_twice(trainer, monkeypatch, tmp_path):
    """As after a restart of the metrics actor, if Ray repeats its calls in another order."""

    class Mine(helpers.Events):
        def close(self):
            helpers.Notes(tmp_path / "ends").add(len(self.of(rt.RunStarted)))

    once = DriverClient._open
    monkeypatch.setattr(DriverClient, "_open", lambda link: once(link) and once(link))
    trainer(workers=1, loggers=[Mine()]).fit(helpers.learner(), helpers.loader())
    assert helpers.Notes(tmp_path / "ends").rows() == [(1,)]


def test_mlflows_file_may_be_deleted_between_two_calls(trainer, tmp_path):
    for _ in range(2):
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        result = trainer(workers=1, loggers=[rt.MLflow()]).fit(helpers.learner(), helpers.loader())
        with contextlib.closing(sqlite3.connect(tmp_path / "runs/mlflow.db")) as file:
            assert file.execute("SELECT run_uuid FROM runs").fetchall() == [(result.mlflow_run_id,)]


def test_what_a_call_sets_on_its_class_and_in_the_environment_is_gone(ask):
    class Mine:
        pass

    def marked():
        found = hasattr(Mine, "mark") + ("MARK" in os.environ) + ("/mark" in sys.path)
        Mine.mark = os.environ["MARK"] = "1"
        sys.path.append("/mark")
        return found

    assert ask(marked) == ask(marked) == [0, 0]


def test_a_hook_on_all_modules_does_not_reach_the_next_call(ask, trainer):
    def hook():
        torch.nn.modules.module.register_module_forward_hook(lambda module, _, output: output * 2)
        return 0

    ask(hook, workers=1)
    result = trainer(workers=2).fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))


def test_torchs_switches_are_put_back_without_a_new_process(ask):
    def switch():
        found = torch.get_autocast_dtype("cpu") == torch.float16
        found |= not (torch.is_autocast_cache_enabled() and mha.get_fastpath_enabled())
        torch.set_autocast_dtype("cpu", torch.float16)
        torch.set_autocast_cache_enabled(False)
        mha.set_fastpath_enabled(False)
        return found

    before = ask(os.getpid)
    assert ask(switch) == ask(switch) == [False, False]
    assert set(ask(os.getpid)) == set(before)


def test_a_patch_to_a_library_does_not_reach_the_next_call(ask):
    def patch():
        found = torch.nn.functional.relu(torch.tensor(-1.0)).item()
        torch.nn.functional.relu = lambda tensor: tensor
        return found

    assert ask(patch, workers=1) == ask(patch, workers=1) == [0]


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
)
def test_what_cannot_be_put_back_is_noticed(change, monkeypatch):
    monkeypatch.setattr("raytrainer.runtime.ray.side_effects._INFRASTRUCTURE", {"raytrainer"})
    leftovers = SideEffectDetector()
    assert not leftovers.has_side_effects()
    with contextlib.ExitStack() as undo:
        change(undo)
        assert leftovers.has_side_effects()


def test_a_worker_that_died_while_idle_is_replaced_and_is_no_failure(ask, trainer):
    victim = psutil.Process(ask(os.getpid)[0])
    victim.kill()
    helpers.assert_all_end([victim])
    events, elastic = helpers.Events(), ScalingConfig(num_workers=(1, 2))
    own = trainer(workers=elastic, recovery=rt.Recovery(max_failures=0), progress=events)
    result = own.fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    assert [event.workers for event in events.of(rt.RunStarted)] == [2]
    assert not result.warnings


def test_a_call_from_another_thread_does_not_wait_for_the_kept_workers_room(trainer, tmp_path):
    held, go = tmp_path / "held", tmp_path / "go"
    holding = helpers.At(1, lambda _: (held.touch(), helpers.wait_until(go.exists)))
    first = trainer(workers=1, callbacks=[holding])
    waiting = threading.Event()

    class Told(helpers.Events):
        def handle(self, events):
            if any("Waiting for room" in getattr(event, "text", "") for event in events):
                waiting.set()

    large = ScalingConfig(num_workers=1, resources_per_worker={"CPU": 8})
    second = trainer(workers=large, progress=Told())
    with ThreadPoolExecutor() as threads:
        fits = [threads.submit(first.fit, helpers.learner(), helpers.loader())]
        helpers.wait_until(held.exists)
        fits.append(threads.submit(second.fit, helpers.learner(), helpers.loader()))
        helpers.wait_until(waiting.is_set)
        go.touch()
        assert [fit.result().status for fit in fits] == ["completed"] * 2
