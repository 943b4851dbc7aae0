"""Checks that must hold on every kind of storage, for the tests of the disk and of S3."""

import hashlib
import random
import threading

import helpers
import pytest

import raytrainer as rt
from raytrainer.storage.files import CHUNK_BYTES, Files


def assert_locked_until_stopped_remotely(trainer, storage):
    """Assert that a live run refuses a second driver, and that `raytrainer stop` ends it."""
    began, results = threading.Event(), []
    first = trainer(name="r", storage_path=storage, max_steps=10**9)
    first.callbacks = [helpers.At(1, lambda _: began.set())]
    endless = rt.Shards(lambda _: iter(lambda: helpers.regression(2)[:], None))
    thread = threading.Thread(target=lambda: results.append(first.fit(helpers.learner(), endless)))
    thread.start()
    try:
        helpers.wait_until(began.is_set)
        with pytest.raises(rt.ConfigError, match="another driver"):
            trainer(name="r", storage_path=storage).fit(helpers.learner(), endless)
        done = helpers.cli("stop", (Files.at(storage) / "r").uri)
    finally:
        first.interrupter.stop("the test is over")
        thread.join()
    assert done.stdout == f"r: interrupted, saved at step {results[0].steps:,}\n"
    assert results[0].reason == "raytrainer stop"


def assert_checksums_match_hashlib(files):
    """Assert that `Files.sha256` is right for sizes around the chunk in which it reads."""
    for size in (0, 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 5):
        files.write("f", data := random.Random(size).randbytes(size))
        assert files.sha256("f") == hashlib.sha256(data).hexdigest()
