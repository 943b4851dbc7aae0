"""Remote storage at its worst. fsspec's memory stands in for Azure and Google's."""

import json
import time
import uuid
from types import SimpleNamespace

import helpers
import pytest
from fsspec.implementations.cached import SimpleCacheFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import raytrainer as rt
from raytrainer.storage import lock, retry
from raytrainer.storage.files import Files
from raytrainer.tracking import recorder as recording
from raytrainer.tracking.events import WorkersChanged


class Blobs(MemoryFileSystem):
    """Written in place, as an object store is. `before(path, mode)` may raise."""

    protocol = "abfs"
    cachable = False

    def __init__(self):
        super().__init__()
        self.root, self.before = f"/{uuid.uuid4().hex}", lambda path, mode: None

    def _open(self, path, mode="rb", **options):
        self.before(path, mode)
        return super()._open(path, mode, **options)


@pytest.fixture
def blobs():
    return Blobs()


@pytest.fixture
def fit(trainer, blobs):
    def fit(**settings):
        own = trainer(name="r", storage_path=blobs.root, storage_filesystem=blobs, **settings)
        return own.fit(helpers.learner(), helpers.loader())

    return fit


@pytest.fixture
def clock(monkeypatch):
    """For retries, time passes only by sleeping."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retry, "time", clock)
    return clock


@pytest.mark.parametrize("failing", ["w", "rw"])
def test_one_deadline_covers_an_outage_and_the_next_gets_its_own(blobs, clock, failing):
    def fail(path, mode):
        if mode[0] in failing:
            clock.sleep(3)
            raise TimeoutError("no answer")

    files = Files.at(blobs.root, blobs)
    files.write("old", b"1")
    for _ in range(2):
        began, blobs.before = clock.now, fail
        for name in "abcdefgh":
            with pytest.raises(OSError, match="no answer"):
                (files / name).write(name, b"")
            assert "r" in failing or files.read("old") == b"1"
        assert 60 <= clock.now - began <= 70
        blobs.before = lambda path, mode: None
        clock.sleep(5)
        files.write("new", b"")


def test_an_error_of_any_class_is_retried(fit, blobs):
    class HttpError(Exception):
        pass

    def flaky(path, mode):
        if (path, mode) not in seen:
            seen.add((path, mode))
            raise HttpError("503")

    seen, blobs.before = set(), flaky
    helpers.assert_close(
        rt.load_weights(helpers.linear(), fit().checkpoint), helpers.plain_loop(helpers.loader())
    )


@pytest.mark.parametrize("name", ["lease.json", "run.json", "checkpoints/*/manifest.json"])
def test_a_blob_that_a_kill_left_empty_blocks_no_resume(fit, blobs, monkeypatch, name):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    fit()
    blobs.pipe(f"{blobs.root}/r/{name}".replace("*", "step-00000003"), b"")
    helpers.assert_close(fit(epochs=2).model, helpers.plain_loop(helpers.loader(), epochs=2))


def test_a_file_that_is_read_while_it_is_replaced_is_read_again(blobs):
    versions = [b'{"step": 1', b"", b"", b'{"step": 100}']
    blobs.pipe(f"{blobs.root}/live.json", b"")
    blobs.before = lambda path, mode: mode == "rb" and blobs.pipe(path, versions.pop(0))
    assert Files.at(blobs.root, blobs).read_json("live.json") == {"step": 100}


def test_a_clock_that_is_ahead_takes_no_live_run(fit, blobs):
    def renewed():
        return json.dumps({"owner": "alive", "time": time.time() - 35}).encode()

    def renew(path, mode):
        if (
            mode == "rb"
            and path.endswith("lease.json")
            and b"alive" in blobs.store[path].getvalue()
        ):
            blobs.pipe(path, renewed())

    blobs.pipe(f"{blobs.root}/r/lease.json", renewed())
    blobs.before = renew
    with pytest.raises(rt.ConfigError, match="another driver"):
        fit()


def test_a_filesystem_that_reads_from_a_cache_is_refused(trainer, blobs, tmp_path):
    class Stale(SimpleCacheFileSystem):
        def _open(self, path, mode="rb", **options):
            return (super() if mode == "rb" else self.fs)._open(path, mode, **options)

    cached = Stale(fs=blobs, cache_storage=str(tmp_path / "cache"))
    with pytest.raises(rt.ConfigError, match="without a cache"):
        trainer(storage_path=blobs.root, storage_filesystem=cached).fit(
            helpers.learner(), helpers.loader()
        )


def test_a_filesystem_that_the_workers_do_not_share_is_refused(trainer):
    own = trainer(workers=2, storage_path="/own", storage_filesystem=MemoryFileSystem())
    with pytest.raises(rt.ConfigError, match="worker 0 does not find the run /own"):
        own.fit(helpers.learner(), helpers.loader())


def test_a_long_run_writes_its_files_ever_less_often(blobs, monkeypatch):
    """A day on the recorder's clock, with news at every tick."""

    class Ticks:
        def wait(self, seconds):
            clock.now += seconds
            recorder.add([WorkersChanged(workers=1, reason="news")])
            return clock.now > 24 * 3600

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    files, written = Files.at(blobs.root, blobs), []
    files.write_json("run.json", {})
    recorder = recording.Recorder(recording.RecorderConfig("call", files, log_file=False))
    recorder.abandon()  # Its own thread.
    recorder.activate()
    monkeypatch.setattr(recording, "time", clock)
    monkeypatch.setattr(recorder, "_closed", Ticks())
    monkeypatch.setattr(recorder, "flush", lambda: written.append(clock.now))
    recorder._flush_periodically(local=False)
    assert (written[:3], 2880 < len(written) < 3000) == ([2, 4, 6], True)


def test_googles_own_retries_are_bounded():
    files = Files.at("gs://anonymous@bucket/runs?endpoint_override=127.0.0.1:9&scheme=http")
    assert files.fs.__reduce__()[1][0]["retry_time_limit"].total_seconds() == 5
