"""Tests storage on a real S3 server, under concurrent writes and during outages."""

import contextlib
import threading

import block_models
import helpers
import pytest
import s3fs

import raytrainer as rt
from raytrainer.storage import lock, retry
from raytrainer.storage.files import Files


def test_object_that_is_being_rewritten_is_never_read_partially(s3):
    files, done = Files.at(s3), threading.Event()

    def write():
        for size in range(10**9):
            files.write_json("live.json", {"text": "x" * 10 * size})
            if done.is_set():
                return

    thread = threading.Thread(target=write)
    thread.start()
    try:
        helpers.wait_until(lambda: files.exists("live.json"))
        sizes = set()
        while len(sizes) < 60:
            sizes.add(len(files.read_json("live.json")["text"]))
    finally:
        done.set()
        thread.join()
    assert all(size % 10 == 0 for size in sizes)


def test_s3fs_listing_cache_does_not_hide_new_checkpoints(trainer, s3, s3_server):
    fs = s3fs.S3FileSystem(key="tester", secret="s3-password", endpoint_url=s3_server.uri)
    storage = {"storage_path": Files.at(s3).root, "storage_filesystem": fs}
    for epochs in (1, 2):
        configured = trainer(name="r", workers=2, epochs=epochs, **storage)
        result = configured.fit(helpers.learner(), helpers.loader())
        saved = rt.load_weights(helpers.linear(), result.checkpoint)
        helpers.assert_close(saved, helpers.plain_loop(helpers.loader(), epochs=epochs))


def test_fsdp_workers_write_and_read_shards_and_predictions(trainer, s3):
    data = helpers.loader()
    for epochs, workers in [(1, 3), (2, 2)]:
        configured = trainer(
            name="r", storage_path=s3, workers=workers, strategy="fsdp", epochs=epochs
        )
        result = configured.fit(block_models.learner(), data)
    assert "model-00002-of-00002.safetensors" in Files.at(result.checkpoint_path).list_names()
    helpers.assert_close(result.model, block_models.plain_loop(data, epochs=2), 2e-5)
    rows = rt.ParquetDataset(
        configured.predict(block_models.learner(), data, output=(Files.at(s3) / "out").uri)
    )
    assert sorted(rows[n]["index"] for n in range(len(rows))) == list(range(22))


UPLOAD = """
    import sys, helpers
    from raytrainer.storage.files import Files

    files, data = Files.at(sys.argv[1]), memoryview(bytes(range(256)) * (300 << 12))
    files.write("small", b"x")
    before = helpers.peak_megabytes()
    files.write("large", data)
    print(helpers.peak_megabytes() - before)
    assert files.read("large") == data
"""


def test_large_upload_makes_no_second_copy(s3, tmp_path):
    process = helpers.python(UPLOAD, s3, cwd=tmp_path)
    output = process.communicate()[0]
    assert (process.returncode, int(output) < 100) == (0, True), output


def test_run_fails_if_its_folder_is_deleted(trainer, s3):
    def delete(_):
        Files.at(s3).remove("r")

    configured = trainer(
        name="r", storage_path=s3, max_steps=10**9, callbacks=[helpers.At(2, delete)]
    )
    endless = rt.Shards(lambda _: iter(lambda: helpers.regression(2)[:], None))
    with pytest.raises(rt.CheckpointError, match="deleted or moved"):
        configured.fit(helpers.learner(), endless)


def test_frozen_server_fails_the_run_which_then_resumes(trainer, s3, s3_server, monkeypatch):
    def freeze(_):
        helpers.wait_until(lambda: rt.open_run((Files.at(s3) / "r").uri).checkpoints)
        silence.enter_context(s3_server.frozen())

    settings = {"name": "r", "storage_path": s3, "epochs": 3}
    with contextlib.ExitStack() as silence, monkeypatch.context() as patch:
        patch.setattr(retry, "RETRY_SECONDS", 1.0)
        with pytest.raises(rt.CheckpointError, match="Cannot write"):
            trainer(**settings, callbacks=[helpers.At(4, freeze)]).fit(
                helpers.learner(), helpers.loader()
            )
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    result = trainer(**settings).fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), epochs=3))
    assert rt.open_run(result.path).steps()["step"].to_pylist() == list(range(1, 10))
