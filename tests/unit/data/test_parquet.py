"""Tests `ParquetDataset` on folders as other tools write them. The oracle is pyarrow's reader."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from custom_objects import seen_by
from torch.utils.data import DataLoader

import raytrainer as rt


def write(path, **columns):
    """Write columns to a Parquet file, and create its folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def assert_same(actual, expected):
    """Assert that two nested values have equal types, dtypes and contents."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture
def table(tmp_path):
    """Return a folder of two files with 400 rows in all, in row groups of five."""
    folder = tmp_path / "table"
    folder.mkdir()
    for part in range(2):
        numbers = np.arange(200 * part, 200 * part + 200)
        rows = {"number": numbers, "pixels": [[n, 0.5] for n in numbers], "text": map(str, numbers)}
        rows = pa.table({name: list(column) for name, column in rows.items()})
        pq.write_table(rows, folder / f"{part}.parquet", row_group_size=5)
    return folder


def test_rows_are_dicts_in_file_order(table):
    rows = rt.ParquetDataset(table)
    assert len(rows) == 400
    assert (rows[203]["number"], rows[203]["text"], rows[-1]["number"]) == (203, "203", 399)
    assert rows[7]["pixels"].tolist() == [7, 0.5]
    assert rt.ParquetDataset(table, columns=["text"])[1] == {"text": "1"}


def test_shuffle_reads_each_row_group_once(trainer, table, monkeypatch):
    reads, open_file = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda *a, **k: reads.append(a) or open_file(*a, **k))
    rows = rt.ParquetDataset(table, columns=["number"], transform=lambda row: row["number"])
    seen, _ = seen_by(trainer(), DataLoader(rows, 32, shuffle=True))
    assert sorted(seen) == list(range(400))
    assert len({number // 5 for number in seen[:32]}) > 8
    assert len(reads) == 80
    assert seen[:4] == [336, 391, 393, 345]  # The order that stored runs resume in.


def test_missing_column_or_folder_is_named(table, tmp_path):
    with pytest.raises(rt.ConfigError, match="no column 'label'"):
        rt.ParquetDataset(table, columns=["label"])
    with pytest.raises(rt.ConfigError, match="no Parquet file"):
        rt.ParquetDataset(tmp_path / "missing")


def test_files_are_found_whatever_their_names(tmp_path):
    names = ["000000_0", "a.parquet", "b.parquet.gzip", "c.PARQUET", "d/part-0.snappy.parquet"]
    for number, name in enumerate([*names, "_temporary/e.parquet", ".f.parquet"]):
        write(tmp_path / name, number=[number, number])
    (tmp_path / "_SUCCESS").touch()
    expected = pq.read_table(tmp_path).to_pylist()
    for name, text in (("README.md", "# Data"), ("dataset_info.json", "{}"), ("d_$folder$", "")):
        (tmp_path / name).write_text(text)
    assert (list(rt.ParquetDataset(tmp_path)), len(expected)) == (expected, 10)


@pytest.mark.parametrize(("name", "size"), [("000001_0", 50), ("b.parquet", 0)])
def test_truncated_file_is_never_skipped(tmp_path, name, size):
    write(tmp_path / "a.parquet", number=[1])
    (tmp_path / name).write_bytes((tmp_path / "a.parquet").read_bytes()[:size])
    with pytest.raises(rt.ConfigError, match=f"Cannot read .*{name}"):
        rt.ParquetDataset(tmp_path)


def test_hive_partitions_become_columns(tmp_path):
    folder = tmp_path / "above=1"
    rows = pa.table({"x": [0.5, 1.5, 2.5], "label": [7, 10, 7], "city": ["a/b", "é ü", "a/b"]})
    pq.write_to_dataset(rows, folder, partition_cols=["label", "city"])
    assert list(rt.ParquetDataset(folder)) == pq.read_table(folder).to_pylist()
    (labels,) = DataLoader(rt.ParquetDataset(folder, columns=["label"]), 3)
    torch.testing.assert_close(labels, {"label": torch.tensor([10, 7, 7])})
    write(tmp_path / "both/day=01/label=3/a.parquet", day=["01"])
    write(tmp_path / "null/day=__HIVE_DEFAULT_PARTITION__/a.parquet", x=[1])
    write(tmp_path / "null/day=2/a.parquet", x=[2])
    assert list(rt.ParquetDataset(tmp_path / "both")) == [{"day": "01", "label": 3}]
    assert [row["day"] for row in rt.ParquetDataset(tmp_path / "null")] == [2, None]


BLOCK = np.arange(6, dtype=np.float32).reshape(3, 2)
FLOATS = pa.list_(pa.float32())


def permuted_column():
    """Return a tensor column whose axes are stored permuted."""
    kind = pa.fixed_shape_tensor(pa.float32(), [3, 2], permutation=[1, 0])
    return pa.ExtensionArray.from_storage(kind, pa.array([BLOCK.ravel()], kind.storage_type))


COLUMNS = {
    "nested": (
        pa.array([BLOCK.tolist(), [[1], [2, 3]], None, [], [[1]]], pa.list_(FLOATS)),
        [BLOCK, [np.float32([1]), np.float32([2, 3])], None, np.float32([]), np.float32([[1]])],
    ),
    "fixed": (pa.array([BLOCK.tolist()], pa.list_(pa.list_(pa.float32(), 2), 3)), [BLOCK]),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([BLOCK])), [BLOCK]),
    "permuted": (permuted_column(), [BLOCK.T]),
    "mask": (pa.array([[True, False]]), [np.array([True, False])]),
    "struct": (
        pa.array([{"v": [1], "s": "a"}, None], pa.struct({"v": FLOATS, "s": pa.string()})),
        [{"v": np.float32([1]), "s": "a"}, None],
    ),
    "structs": (pa.array([[{"v": [1]}]]), [[{"v": np.int64([1])}]]),
    "null": (pa.array([1, None], pa.float32()), [np.float32(1), None]),
    "hole": (pa.array([[1, None], [2, 3]]), [[np.int64(1), None], np.int64([2, 3])]),
    "nan": (pa.array([[1, None]], FLOATS), [np.float32([1, np.nan])]),
    "view": (pa.array(["a", None], pa.string_view()), ["a", None]),
    "views": (pa.array([["a"]], pa.list_(pa.string_view())), [["a"]]),
    "list view": (
        pa.array([[1], [2, 3]], pa.list_view(pa.int8())),
        [np.int8([1]), np.int8([2, 3])],
    ),
    "map": (pa.array([[("k", "v")]], pa.map_(pa.string(), pa.string_view())), [[("k", "v")]]),
    "texts": (pa.array(["a", None, "a"]), ["a", None, "a"]),
    "category": (pa.array(["a", "b", "a"]).dictionary_encode(), ["a", "b", "a"]),
}


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20], ids=["disk", "memory"])
@pytest.mark.parametrize("name", COLUMNS)
def test_value_is_the_same_read_alone_or_in_a_batch(tmp_path, monkeypatch, name, cache_bytes):
    monkeypatch.setattr("raytrainer.data.parquet.row_groups.MAX_CACHED_BYTES", cache_bytes)
    column, expected = COLUMNS[name]
    write(tmp_path / "a.parquet", value=column)
    rows = rt.ParquetDataset(tmp_path, transform=lambda row: row["value"])
    assert_same(list(rows), expected)
    assert_same(rows.__getitems__([*range(len(rows)), 0][::-1]), [*expected, expected[0]][::-1])


def test_files_with_compatible_schemas_read_as_in_pyarrow(tmp_path):
    late = pa.array([datetime(9999, 1, 1)], pa.timestamp("us"))
    write(tmp_path / "a", when=late, text=["a"], __index_level_0__=[4])
    write(tmp_path / "b", when=pa.array([0], pa.timestamp("ns", "UTC")), text=[b"b"])
    assert list(rt.ParquetDataset(tmp_path)) == pq.read_table(tmp_path).to_pylist()


def test_all_files_are_read_with_one_unified_schema(tmp_path):
    write(tmp_path / "a", x=pa.array([1], pa.int32()), y=[None], z=["text"])
    write(tmp_path / "b", z=[1], y=pa.array([[2]], FLOATS), x=[2**40])
    rows = rt.ParquetDataset(tmp_path, columns=["x", "y"])
    expected = [{"x": np.int64(1), "y": None}, {"x": np.int64(2**40), "y": np.float32([2])}]
    assert_same(list(rows), expected)
    with pytest.raises(rt.ConfigError, match=r"'z' is int64 in .*/b, and string in the files"):
        rt.ParquetDataset(tmp_path)


def test_tensors_of_two_shapes_are_refused(tmp_path):
    for name, block in (("a", BLOCK), ("b", BLOCK.T.copy())):
        write(tmp_path / name, x=pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([block])))
    with pytest.raises(rt.ConfigError, match=r"of shape \[2, 3\] in .*/b, and .* \[3, 2\]"):
        rt.ParquetDataset(tmp_path)
