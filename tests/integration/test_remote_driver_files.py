"""A worker on another machine hashes the driver's files on the driver's node."""

import hashlib

import pytest
import ray

from raytrainer.runtime.ray.remote_fs import RemoteDriverFiles
from raytrainer.storage.files import CHUNK_BYTES, Files
from raytrainer.storage.read_progress import on_read_progress


def test_hash_reports_each_chunk_and_raises_the_drivers_error(cluster, tmp_path):
    local, data, chunks = Files.at(tmp_path), bytes(2 * CHUNK_BYTES + 1), []
    node = ray.get_runtime_context().get_node_id()
    remote = RemoteDriverFiles(local.fs, local.root, local.uri, node=node)
    local.write("large", data)
    local.write("empty", b"")
    with on_read_progress(lambda: chunks.append(None)):
        assert remote.sha256("large") == hashlib.sha256(data).hexdigest()
    assert len(chunks) == 3
    assert remote.sha256("empty") == hashlib.sha256().hexdigest()
    assert remote.copy_id("large") == local.copy_id("large")
    with pytest.raises(FileNotFoundError):
        remote.sha256("absent")
