"""Checks that `fit` respects and restores the process's signal handlers."""

import os
import signal

import helpers


def test_hangup_is_ignored_under_nohup(trainer):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        hang_up = helpers.At(1, lambda _: os.kill(os.getpid(), signal.SIGHUP))
        result = trainer(callbacks=[hang_up]).fit(helpers.learner(), helpers.loader())
    finally:
        signal.signal(signal.SIGHUP, before)
    assert result.status == "completed"


def test_handlers_are_restored(trainer):
    numbers = signal.SIGINT, signal.SIGTERM
    before = list(map(signal.getsignal, numbers))
    trainer().fit(helpers.learner(), helpers.loader())
    assert list(map(signal.getsignal, numbers)) == before
