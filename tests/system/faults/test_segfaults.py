"""A segmentation fault is reported with the line of the user's code that caused it."""

import ctypes
import signal

import helpers
import pytest

import raytrainer as rt


def segfaulting(model, batch):
    return ctypes.string_at(0)


def test_segfault_on_a_worker_names_its_line(trainer):
    line = segfaulting.__code__.co_firstlineno + 1
    with pytest.raises(rt.TrainingError, match=rf"(?s)Segmentation fault.*line {line} in segfault"):
        trainer(workers=1, recovery=rt.Recovery(max_failures=0)).fit(
            helpers.learner(step=segfaulting), helpers.loader()
        )


def test_segfault_in_the_calling_process_names_its_line(tmp_path):
    script = """
        import ctypes, helpers, raytrainer as rt
        learner = helpers.learner(step=lambda model, batch: ctypes.string_at(0))
        rt.Trainer(workers=0, loggers=[]).fit(learner, helpers.loader())
    """
    process = helpers.python(script, cwd=tmp_path)
    assert 'script.py", line 3 in <lambda>' in process.communicate()[0]
    assert process.returncode == -signal.SIGSEGV
