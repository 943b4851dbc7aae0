"""Tests `ParquetDataset` on a real S3 server, and its memory on row groups that expand hugely."""

import threading

import helpers
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from custom_objects import seen_by
from torch.utils.data import DataLoader

import raytrainer as rt
from raytrainer.storage.files import Files


def store(files, count):
    rows = pa.table({"id": range(count), "part": np.arange(count) % 2})
    pq.write_to_dataset(rows, files.root, ["part"], filesystem=files.fs, row_group_size=2)


def test_forked_loader_processes_read_from_s3(trainer, s3):
    store(Files.at(s3), 240)
    rows = rt.ParquetDataset(s3, transform=lambda row: row["id"] * 2 + row["part"])
    seen, _ = seen_by(trainer(epochs=2), DataLoader(rows, 8, shuffle=True, num_workers=4))
    assert sorted(seen) == sorted([2 * n + n % 2 for n in range(240)] * 2)


def test_reading_survives_a_server_restart(s3, s3_server):
    store(Files.at(s3), 4)
    rows = rt.ParquetDataset(s3)
    s3_server.stop()
    restart = threading.Timer(2, s3_server.start)
    restart.start()
    try:
        assert [row["id"] for row in rows] == [0, 2, 1, 3]
    finally:
        restart.join()


READ = """
    import sys, helpers, raytrainer as rt, pyarrow.dataset
    from torch.utils.data import DataLoader

    def measure(row):
        blob = row["blob"] if isinstance(row["blob"], bytes) else row["blob"]["bytes"]
        return row["id"], blob[0], len(blob)

    rows = rt.ParquetDataset("data", transform=measure)
    before = helpers.peak_megabytes()
    for ids, firsts, sizes in DataLoader(rows, 16, sampler=range(len(rows) - 1, -1, -7)):
        assert (firsts == ids % 4).all() and (sizes == 1 << 20).all()
    print(helpers.peak_megabytes() - before)
"""


@pytest.mark.parametrize(
    ("groups", "megabytes", "nested", "max_megabytes"),
    [(1, 2200, True, 1300), (8, 200, False, 300)],
)
def test_huge_row_groups_are_read_within_the_memory_bound(
    tmp_path, groups, megabytes, nested, max_megabytes
):
    ids = np.arange(groups * megabytes)
    blobs = pa.array([bytes([n]) * (1 << 20) for n in range(4)])
    column = pa.DictionaryArray.from_arrays(ids % 4, blobs)
    column = pa.StructArray.from_arrays([column], ["bytes"]) if nested else column
    options = {"store_schema": False, "dictionary_pagesize_limit": 1 << 30}
    table = pa.table({"id": ids, "blob": column})
    pq.write_table(table, tmp_path / "data", row_group_size=megabytes, **options)
    assert (tmp_path / "data").stat().st_size < 20 << 20
    process = helpers.python(READ, cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert int(output) < max_megabytes
