"""Tests when `keep_workers` must replace or release a process instead of reusing it.

Each call must behave as it would on new workers.
"""

import contextlib
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import helpers
import psutil
import torch
import torch._dynamo
from ray.train import ScalingConfig

import raytrainer as rt


def test_module_that_cannot_be_reimported_gets_a_new_process(on_workers, user_module, monkeypatch):
    monkeypatch.setattr(os, "taken", False, raising=False)
    mine = user_module(
        "import os\nassert not getattr(os, 'taken', 0)\nos.taken = 1\ndef f(): return 7"
    )
    assert on_workers(mine.f, workers=1) == on_workers(mine.f, workers=1) == [7]


def test_logger_module_that_cannot_be_reimported_works_twice(
    trainer, user_module, monkeypatch, tmp_path
):
    monkeypatch.setattr(os, "taken", False, raising=False)
    mine = user_module(
        "import helpers, os\nassert not getattr(os, 'taken', 0)\nos.taken = 1\n"
        "class Mine(helpers.Events):\n"
        f" def close(self): helpers.Notes({str(tmp_path / 'ends')!r}).add(1)"
    )
    for _ in range(2):
        trainer(workers=1, loggers=[mine.Mine()]).fit(helpers.learner(), helpers.loader())
    assert len(helpers.Notes(tmp_path / "ends").rows()) == 2


def test_mlflow_file_may_be_deleted_between_calls(trainer, tmp_path):
    for _ in range(2):
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        result = trainer(workers=1, loggers=[rt.MLflow()]).fit(helpers.learner(), helpers.loader())
        with contextlib.closing(sqlite3.connect(tmp_path / "runs/mlflow.db")) as file:
            assert file.execute("SELECT run_uuid FROM runs").fetchall() == [(result.mlflow_run_id,)]


def test_global_module_hook_does_not_reach_the_next_call(on_workers, trainer):
    def hook():
        torch.nn.modules.module.register_module_forward_hook(lambda module, _, output: output * 2)
        return 0

    on_workers(hook, workers=1)
    result = trainer(workers=2).fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))


def test_library_patch_does_not_reach_the_next_call(on_workers):
    def patch():
        inherited = torch.nn.functional.relu(torch.tensor(-1.0)).item()
        torch.nn.functional.relu = lambda tensor: tensor
        return inherited

    assert on_workers(patch, workers=1) == on_workers(patch, workers=1) == [0]


def test_worker_that_died_while_idle_is_replaced_without_a_failure(on_workers, trainer):
    victim = psutil.Process(on_workers(os.getpid)[0])
    victim.kill()
    helpers.assert_all_end([victim])
    events, elastic = helpers.Events(), ScalingConfig(num_workers=(1, 2))
    strict = trainer(workers=elastic, recovery=rt.Recovery(max_failures=0), progress=events)
    result = strict.fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    assert [event.workers for event in events.of(rt.RunStarted)] == [2]
    assert not result.warnings


def test_kept_workers_are_released_for_a_waiting_call_from_another_thread(trainer, tmp_path):
    started, release = tmp_path / "held", tmp_path / "go"
    holding = helpers.At(1, lambda _: (started.touch(), helpers.wait_until(release.exists)))
    first = trainer(workers=1, callbacks=[holding])
    waiting = threading.Event()

    class NoticeWaiting(helpers.Events):
        def handle(self, events):
            if any("Waiting for room" in getattr(event, "text", "") for event in events):
                waiting.set()

    large = ScalingConfig(num_workers=1, resources_per_worker={"CPU": 8})
    second = trainer(workers=large, progress=NoticeWaiting())
    with ThreadPoolExecutor() as threads:
        fits = [threads.submit(first.fit, helpers.learner(), helpers.loader())]
        helpers.wait_until(started.exists)
        fits.append(threads.submit(second.fit, helpers.learner(), helpers.loader()))
        helpers.wait_until(waiting.is_set)
        release.touch()
        assert [fit.result().status for fit in fits] == ["completed"] * 2
