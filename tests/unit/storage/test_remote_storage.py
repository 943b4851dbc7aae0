"""Tests unreliable remote storage. fsspec's in-memory filesystem stands in for Azure and GCS."""

import json
import time
import uuid
from types import SimpleNamespace

import helpers
import pytest
from fsspec.implementations.cached import SimpleCacheFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import raytrainer as rt
from raytrainer.storage.files import Files
from raytrainer.tracking import recorder as recording
from raytrainer.tracking.events import WorkersChanged


class Blobs(MemoryFileSystem):
    """Writes files in place, as an object store does. `before(path, mode)` may raise."""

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
        run_trainer = trainer(
            name="r", storage_path=blobs.root, storage_filesystem=blobs, **settings
        )
        return run_trainer.fit(helpers.learner(), helpers.loader())

    return fit


@pytest.fixture
def clock(monkeypatch):
    """Give retries, rereads and leases a clock on which time passes only by sleeping."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=time.time)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in ("files", "lock", "retry"):
        monkeypatch.setattr(f"raytrainer.storage.{module}.time", clock)
    return clock


@pytest.mark.parametrize("failing", ["w", "rw"])
def test_retries_share_one_deadline_for_each_outage(blobs, clock, failing):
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


def test_error_of_any_class_is_retried(fit, blobs, clock):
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
def test_empty_blob_left_by_a_kill_does_not_block_a_resume(fit, blobs, clock, name):
    fit()
    blobs.pipe(f"{blobs.root}/r/{name}".replace("*", "step-00000003"), b"")
    helpers.assert_close(fit(epochs=2).model, helpers.plain_loop(helpers.loader(), epochs=2))


def test_file_that_is_replaced_during_a_read_is_read_again(blobs):
    versions = [b'{"step": 1', b"", b"", b'{"step": 100}']
    blobs.pipe(f"{blobs.root}/live.json", b"")
    blobs.before = lambda path, mode: mode == "rb" and blobs.pipe(path, versions.pop(0))
    assert Files.at(blobs.root, blobs).read_json("live.json") == {"step": 100}


def test_skewed_clock_does_not_take_over_a_live_lease(fit, blobs, clock):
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


def test_caching_filesystem_is_refused(trainer, blobs, tmp_path):
    class Stale(SimpleCacheFileSystem):
        def _open(self, path, mode="rb", **options):
            return (super() if mode == "rb" else self.fs)._open(path, mode, **options)

    cached = Stale(fs=blobs, cache_storage=str(tmp_path / "cache"))
    with pytest.raises(rt.ConfigError, match="without a cache"):
        trainer(storage_path=blobs.root, storage_filesystem=cached).fit(
            helpers.learner(), helpers.loader()
        )


def test_long_run_flushes_less_and_less_often(blobs, monkeypatch):
    """Simulate a day on the recorder's clock, with a new event in every second."""

    class Ticks:
        def wait(self, seconds):
            clock.now += seconds
            recorder.add([WorkersChanged(workers=1, reason="news")])
            return clock.now > 24 * 3600

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    files, written = Files.at(blobs.root, blobs), []
    files.write_json("run.json", {})
    recorder = recording.Recorder(recording.RecorderConfig("call", files, log_file=False))
    recorder.abandon()  # This ends its flushing thread, whose loop the test runs itself.
    recorder.activate()
    monkeypatch.setattr(recording, "time", clock)
    monkeypatch.setattr(recording, "redact", str)  # It would scan the environment at every tick.
    monkeypatch.setattr(recorder, "_closed", Ticks())
    monkeypatch.setattr(recorder, "flush", lambda: written.append(clock.now))
    recorder._flush_periodically(local=False)
    assert (written[:3], 2880 < len(written) < 3000) == ([2, 4, 6], True)


def test_gcs_client_retries_are_bounded():
    files = Files.at("gs://anonymous@bucket/runs?endpoint_override=127.0.0.1:9&scheme=http")
    assert files.fs.__reduce__()[1][0]["retry_time_limit"].total_seconds() == 5
