"""Tests which changes to a Ray dataset its fingerprint shows, and which it ignores."""

import random
import shutil

import numpy as np
import pytest
import ray
import ray_datasets
from ray import cloudpickle

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.ray_data import fingerprint

pytestmark = [
    pytest.mark.usefixtures("ray_data_in_this_process"),
    pytest.mark.filterwarnings("ignore:Use 'expr'"),
]


def ranged(rows=40, blocks=2):
    return ray.data.range(rows, override_num_blocks=blocks)


def with_noise(dataset, **columns):
    """Add a column of unseeded noise, and the given constant columns."""

    def add_noise(batch):
        noise = np.random.default_rng().random(len(batch["id"]))
        more = {name: np.full(len(noise), value) for name, value in columns.items()}
        return batch | more | {"x": noise}

    return dataset.map_batches(add_noise)


def facts(dataset):
    return fingerprint.dataset_facts(cloudpickle.dumps(dataset))


def test_fingerprint_ignores_folder_shuffle_and_augmentation(tmp_path):
    def build(folder, modulus=3):
        def flip(batch):
            return batch | {"flipped": batch["id"] * random.choice([-1, 1])}

        files = ray.data.read_parquet(folder, include_paths=True).map_batches(flip)
        return with_noise(files).filter(lambda row: row["id"] % modulus).random_shuffle()

    first = facts(build(folder := ray_datasets.write_ids(tmp_path / "one", 30)))
    moved = str(shutil.copytree(folder, tmp_path / "two"))

    assert None not in (first["columns"], first["first rows"], first["source bytes"])
    assert facts(build(moved)) == first
    assert facts(build(moved, 4))["first rows"] != first["first rows"]


def test_fingerprint_shows_differences_beyond_the_first_rows():
    few, many = ranged(2000).filter(lambda r: r["id"] < 1500), ranged(3000)
    assert facts(few)["filters"] != facts(ranged(2000).filter(lambda r: r["id"] < 1600))["filters"]
    assert (facts(few)["source rows"], facts(many)["source rows"]) == (2000, 3000)


def test_loader_gives_the_same_fingerprint_under_any_seed():
    data = rt.RayData(dataset := ranged().random_shuffle(), batch_size=4)
    loader = make_loader("train", data, 7, True)
    try:
        assert loader.fingerprint() == facts(dataset)
    finally:
        loader.close()
