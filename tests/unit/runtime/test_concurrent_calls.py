"""Calls in several threads of one process each get the result that they would get alone."""

import importlib.abc
import importlib.util
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import helpers
import pytest
import torch
from recovery_checks import reference_run

import raytrainer as rt
from raytrainer.utils import process_lock


def fit_with_dropout(trainer, seed, **settings):
    runner = trainer(**{"seed": seed, "epochs": 4, **settings})
    return runner.fit(helpers.learner(model=helpers.noisy_model), helpers.loader()).model


def in_joined_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def in_future(work):
    with ThreadPoolExecutor() as threads:
        threads.submit(work).result(timeout=helpers.PATIENCE_SECONDS)


def test_concurrent_fits_with_dropout_keep_their_bits(trainer):
    sequential = [reference_run(trainer, fit_with_dropout, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor() as threads:
        concurrent = list(threads.map(lambda seed: fit_with_dropout(trainer, seed), range(3)))
    for model, expected in zip(concurrent, sequential, strict=True):
        helpers.assert_same_bits(model, expected)


@pytest.mark.parametrize("way", [lambda work: work(), in_joined_thread, in_future])
def test_callback_may_fit_and_evaluate(trainer, way):
    inner = []

    def work():
        trainer().evaluate(helpers.learner(model=helpers.linear()), {"test": helpers.loader()})
        inner.append(fit_with_dropout(trainer, 1))

    outer = fit_with_dropout(trainer, 0, callbacks=[helpers.At(2, lambda _: way(work))])
    helpers.assert_same_bits(outer, reference_run(trainer, fit_with_dropout, seed=0))
    helpers.assert_same_bits(*inner, reference_run(trainer, fit_with_dropout, seed=1))


def test_predict_neither_waits_for_a_running_fit_nor_takes_its_settings(trainer):
    def step(model, batch):
        draws = torch.rand(len(batch[0])) + torch.backends.mkldnn.enabled
        return rt.Output(torch.zeros(()), preds=draws)

    model = helpers.linear()  # Built now: its initialization would take draws from the running fit.

    def predict():
        return trainer().predict(helpers.learner(model=model, step=step), helpers.loader())

    def begin(context):
        torch.backends.mkldnn.enabled = False
        begun.set()

    begun, expected = threading.Event(), predict()
    endless = trainer(epochs=10**6, checkpoints=None, callbacks=[helpers.At(1, begin)])
    with ThreadPoolExecutor() as threads:
        fit = threads.submit(
            endless.fit, helpers.learner(model=helpers.noisy_model), helpers.loader()
        )
        helpers.wait_until(begun.is_set)
        predictions = predict()
        endless.interrupter.stop()
    assert torch.equal(predictions, expected)
    steps = fit.result().steps
    sequential = fit_with_dropout(
        trainer, 0, epochs=10**6, max_steps=steps, callbacks=[helpers.At(1, begin)]
    )
    helpers.assert_same_bits(fit.result().model, sequential)


def test_call_that_would_deadlock_with_a_callback_is_refused(trainer, monkeypatch):
    monkeypatch.setattr(process_lock, "_DEADLOCK_SECONDS", 0.0)
    with ThreadPoolExecutor() as threads:
        done, fits = threading.Event(), []

        def wait(context):
            fits.append(threads.submit(fit_with_dropout, trainer, 1))
            fits[0].add_done_callback(lambda _: done.set())
            done.wait()

        fit_with_dropout(trainer, 0, callbacks=[helpers.At(1, wait)])
    with pytest.raises(rt.ConfigError, match="Make the call directly"):
        fits[0].result()


def test_call_waits_for_a_library_that_another_thread_is_importing(trainer, monkeypatch):
    class SlowIPython(importlib.abc.Loader):
        def find_spec(self, name, *_):
            return importlib.util.spec_from_loader(name, self) if name == "IPython" else None

        def exec_module(self, module):
            begun.set()
            helpers.wait_until(lambda: done.is_set() or is_importing(caller))
            module.get_ipython = lambda: None

    def is_importing(thread):
        return "importlib" in sys._current_frames()[thread].f_code.co_filename

    begun, done, caller = threading.Event(), threading.Event(), threading.get_ident()
    expected = fit_with_dropout(trainer, 0, progress="auto")  # Now it has nothing else to import.
    monkeypatch.setitem(sys.modules, "IPython", None)
    del sys.modules["IPython"]
    monkeypatch.setattr(sys, "meta_path", [SlowIPython(), *sys.meta_path])
    with ThreadPoolExecutor() as threads:
        threads.submit(importlib.import_module, "IPython")
        begun.wait()
        try:
            helpers.assert_same_bits(fit_with_dropout(trainer, 0, progress="auto"), expected)
        finally:
            done.set()


@pytest.mark.parametrize(("timeout", "is_waiting"), [(None, True), (60, True), (0, False)])
def test_polling_a_future_is_not_waiting_for_its_thread(timeout, is_waiting):
    """A lock's holder that only polls goes on at once, so nobody may enter in its place."""
    own_future, pollers = queue.Queue(), ThreadPoolExecutor(1)
    holder = pollers.submit(threading.current_thread).result()

    def is_polling():
        return any(frame.f_code.co_name == "result" for frame in process_lock._stack_frames(holder))

    def task():
        future = own_future.get()
        with future._condition:  # This keeps the holder inside `result`, whatever its timeout.
            pollers.submit(future.result, timeout)
            helpers.wait_until(is_polling)
            return process_lock._waits_for(holder, threading.current_thread())

    with pollers, ThreadPoolExecutor() as threads:
        own_future.put(future := threads.submit(task))
        assert future.result() is is_waiting
