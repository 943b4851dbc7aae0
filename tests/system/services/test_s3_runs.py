"""Tests runs on a real S3 server: resuming, leases and checksums. The oracle is the plain loop."""

import helpers
import pyarrow.fs as pafs
import storage_checks

import raytrainer as rt
from raytrainer.storage import lock
from raytrainer.storage.files import Files


def test_run_on_s3_resumes_and_stores_no_password(trainer, s3):
    for callbacks in ([helpers.stop_at(4)], []):
        run_trainer = trainer(name="r", storage_path=s3, workers=2, epochs=3, callbacks=callbacks)
        result = run_trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())
    expected = helpers.plain_loop(helpers.loader(), epochs=3)
    helpers.assert_close(rt.load_weights(helpers.linear(), result.checkpoint), expected)
    run = rt.open_run(result.path)
    assert (run.history, [checkpoint.step for checkpoint in run.checkpoints]) == (
        result.history,
        [6, 9],
    )
    files = Files.at(s3)
    infos = files.fs.get_file_info(pafs.FileSelector(files.root, recursive=True))
    data = b"".join(files.fs.open_input_stream(info.path).read() for info in infos if info.is_file)
    assert (b"Run ended as completed" in data, b"s3-password" in data) == (True, False)


def test_lease_of_a_dead_driver_expires(trainer, s3, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    (Files.at(s3) / "r").write_json(lock.LEASE, {"owner": "a dead driver", "time": 1e12})
    assert trainer(name="r", storage_path=s3).fit(helpers.learner(), helpers.loader()).steps == 3


def test_second_driver_is_refused_and_the_cli_stops_the_first(trainer, s3):
    storage_checks.assert_locked_until_stopped_remotely(trainer, s3)


def test_checksum_covers_each_byte_once(s3):
    storage_checks.assert_checksums_match_hashlib(Files.at(s3))
