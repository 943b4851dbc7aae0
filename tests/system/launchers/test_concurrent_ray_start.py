"""Two threads that both need a private Ray get the plain loop's results, and leave no process."""

import helpers
import pytest

BOTH_START_RAY = """
    import contextlib, sys, helpers, psutil, raytrainer as rt
    from concurrent.futures import ThreadPoolExecutor

    def fit(workers):
        trainer = rt.Trainer(workers=workers, epochs=workers, device="cpu", loggers=[])
        return trainer.fit(helpers.learner(), helpers.loader()).model

    with rt.keep_workers() if sys.argv[1] == "kept" else contextlib.nullcontext():
        models = list(ThreadPoolExecutor().map(fit, [1, 2]))
    for epochs, model in enumerate(models, 1):
        helpers.assert_close(model, helpers.plain_loop(helpers.loader(), epochs=epochs))
    assert not psutil.Process().children(recursive=True)
"""


@pytest.mark.parametrize("how", ["kept", "unkept"])
def test_two_trainers_may_both_need_a_private_ray(tmp_path, how):
    with helpers.python(BOTH_START_RAY, how, cwd=tmp_path) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
