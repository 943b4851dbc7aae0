"""Checks that `keep_workers` in a script reuses a private Ray, and leaves no process behind."""

import os
import signal

import helpers
import psutil
import pytest

SCRIPT = """
    import os, pathlib, signal, sys, helpers, psutil, torch, raytrainer as rt

    def on_workers(function, workers):
        def step(model, batch):
            return rt.Output(torch.zeros(()), preds=torch.tensor([function()]))
        learner = helpers.learner(model=helpers.linear(), step=step)
        trainer = rt.Trainer(workers=workers, device="cpu")
        return set(trainer.predict(learner, helpers.loader(10, 10)).tolist())
"""


def test_calls_share_workers_follow_the_environment_and_leave_no_process(tmp_path):
    calls = """
    handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]
    with rt.keep_workers():
        two = on_workers(os.getpid, 2)
        assert on_workers(os.getpid, 2) == two and len(two) == 2
        assert on_workers(os.getpid, None) == {os.getpid()}
        os.environ["LATER"] = "3"
        assert on_workers(lambda: int(os.environ["LATER"]), 1) == {3}
        del os.environ["LATER"]
        assert on_workers(lambda: "LATER" in os.environ, 1) == {False}
        assert len(on_workers(os.getpid, 5)) == 5
        import ray
        ray.shutdown()
        assert len(on_workers(os.getpid, 2)) == 2
    assert not psutil.Process().children(recursive=True) and not ray.is_initialized()
    assert handlers == [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]
    """
    with helpers.python(SCRIPT + calls, cwd=tmp_path) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output


def test_call_in_another_thread_may_outlast_the_block(tmp_path):
    calls = """
    from concurrent.futures import ThreadPoolExecutor

    def hold():
        pathlib.Path("reached").touch()
        return helpers.wait_until(pathlib.Path("go").exists)

    with rt.keep_workers():
        future = ThreadPoolExecutor().submit(on_workers, hold, 1)
        helpers.wait_until(pathlib.Path("reached").exists)
    pathlib.Path("go").touch()
    assert future.result() == {True}
    assert not psutil.Process().children(recursive=True)
    """
    with helpers.python(SCRIPT + calls, cwd=tmp_path) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output


@pytest.mark.parametrize(
    "where", ["reached() or time.sleep(1000)", "train_forever()"], ids=["between_calls", "in_fit"]
)
def test_ctrl_c_leaves_no_process(cold_start, tmp_path, where):
    calls = f"""
    import time

    def reached(*_):
        pathlib.Path("reached").touch()

    def train_forever():
        callbacks = [helpers.At(1, reached)]
        trainer = rt.Trainer(workers=1, epochs=10**6, loggers=[], callbacks=callbacks)
        trainer.fit(helpers.learner(), helpers.loader())

    try:
        with rt.keep_workers():
            on_workers(os.getpid, 1)
            {where}
    except KeyboardInterrupt:
        print("children:", len(psutil.Process().children(recursive=True)))
    """
    with helpers.python(SCRIPT + calls, cwd=tmp_path) as process:
        helpers.wait_until(lambda: (tmp_path / "reached").exists() or process.poll() is not None)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate()[0]
    assert "children: 0" in output, output
    helpers.assert_all_end(family)
