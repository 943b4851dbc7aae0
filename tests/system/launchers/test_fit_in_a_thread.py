"""Runs `fit` on a thread that the script does not join."""

import helpers

import raytrainer as rt

SCRIPT = """
    import threading, helpers, raytrainer as rt

    class AwaitMain(rt.Callback):
        def on_step_end(self, context):
            started.set()
            threading.main_thread().join()

    started = threading.Event()
    trainer = rt.Trainer(name="late", epochs=2, workers=0, loggers=[], callbacks=[AwaitMain()])
    threading.Thread(target=trainer.fit, args=(helpers.learner(), helpers.loader())).start()
    started.wait()
"""


def test_run_saves_after_the_main_thread_has_ended(tmp_path):
    with helpers.python(SCRIPT, cwd=tmp_path) as process:
        output = process.communicate()[0]
    assert rt.open_run(tmp_path / "runs/late").status == "completed", output
