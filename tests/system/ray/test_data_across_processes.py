"""Tests data that passes between processes: forkserver loaders, Ray Data's files, identities."""

import pickle

import helpers
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from job_variants import assert_workers_record_the_identity
from torch.utils.data import DataLoader, Dataset, IterableDataset

import raytrainer as rt

BLOCK = np.arange(6, dtype=np.float32).reshape(3, 2)
READ_WITHOUT_RAY = """
    import sys, raytrainer as rt

    rows = [*rt.ParquetDataset("new"), *rt.ParquetDataset("old")]
    print([value.shape for row in rows for value in row.values()])
    assert "ray" not in sys.modules
"""


def test_ray_data_tensors_keep_their_shape_with_or_without_ray(cluster, tmp_path):
    import ray.data

    rows = [{"fixed": BLOCK, "ragged": BLOCK[:size]} for size in (1, 3)]
    ray.data.from_items(rows, override_num_blocks=1).write_parquet(str(tmp_path / "new"))
    for actual, expected in zip(rt.ParquetDataset(tmp_path / "new"), rows, strict=True):
        assert (type(actual), actual.keys()) == (dict, expected.keys())
        for name, value in actual.items():
            assert type(value) is np.ndarray
            np.testing.assert_array_equal(value, expected[name], strict=True)
    # As Ray 2.52 writes it.
    extension = {"name": "ray.data.arrow_tensor_v2", "metadata": pickle.dumps((2, 3))}
    extension = {f"ARROW:extension:{key}": value for key, value in extension.items()}
    fields = [pa.field("fixed", pa.large_list(pa.float32()), metadata=extension)]
    pq.write_table(pa.table([[BLOCK.ravel()]], schema=pa.schema(fields)), tmp_path / "old")
    process = helpers.python(READ_WITHOUT_RAY, cwd=tmp_path)
    assert process.communicate()[0] == "[(3, 2), (1, 2), (3, 2), (3, 2), (2, 3)]\n"


@pytest.mark.parametrize("base", [Dataset, IterableDataset])
def test_loader_processes_may_start_by_forkserver(trainer, base):
    class Local(base):  # No other process could import it.
        rows = tuple(helpers.regression())

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index]

        def __iter__(self):
            assert torch.utils.data.get_worker_info().dataset is self
            return iter(self.rows)

    def data():
        return DataLoader(Local(), 8, num_workers=1, multiprocessing_context="forkserver")

    helpers.assert_close(
        trainer(workers=1).fit(helpers.learner(), data).model, helpers.plain_loop(helpers.loader())
    )


@pytest.mark.parametrize("variant", ["activation", "shards", "valid stream"])
def test_workers_and_the_driver_agree_on_the_identity(trainer, tmp_path, variant):
    assert_workers_record_the_identity(trainer, tmp_path, variant)
