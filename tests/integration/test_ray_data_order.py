"""The order of a Ray dataset's rows, what shows that it repeats, and which rows a rank fetches.

The datasets are executed in this process where no coordinator is needed.
"""

import random
import shutil
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import ray_datasets
from ray import cloudpickle
from ray.data import expressions
from ray_datasets import ids

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.ray_data import StreamLostError, coordinator, execution, fingerprint
from raytrainer.data.ray_data.block_reader import Block, RankRows
from raytrainer.data.ray_data.execution import BlockInfo
from raytrainer.data.resume.source import ResumeOptions

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("ignore:Use 'expr'")]


@pytest.fixture(autouse=True)
def _leave_ray_as_it_was(monkeypatch):
    monkeypatch.setattr(ray.remote_function, "_task_launch_hook", None)
    context = ray.data.DataContext.get_current()
    yield
    ray.data.DataContext._set_current(context)


@pytest.fixture
def local_coordinator(monkeypatch):
    """Feeds get a coordinator in this process, which saves starting one for each."""

    class Local:
        def __init__(self, dataset):
            self.blocks, self._own = self, coordinator.DataCoordinator(dataset)

        def remote(self, *arguments):
            return ray.put(self._own.blocks(*arguments))

    monkeypatch.setattr(coordinator, "start", Local)


def ranged(rows=40, blocks=2):
    return ray.data.range(rows, override_num_blocks=blocks)


def texts(folder, **options):
    folder.mkdir(exist_ok=True)
    for number in range(9):
        (folder / f"{number}.csv").write_text(f"id\n{number}\n")
    return ray.data.read_csv(str(folder), override_num_blocks=1, **options)


UNSEEDED = {
    "random_shuffle": lambda folder: ranged().random_shuffle(),
    "randomize_block_order": lambda folder: ranged(blocks=8).randomize_block_order(),
    "shuffle_batches": lambda folder: ranged().shuffle_batches(10),
    "random_sample": lambda folder: ranged().random_sample(0.5),
    "RandomSeedConfig": lambda folder: ranged().random_shuffle(seed=ray.data.RandomSeedConfig()),
    "files": lambda folder: texts(folder, shuffle="files"),
    "FileShuffleConfig": lambda folder: texts(folder, shuffle=ray.data.FileShuffleConfig()),
    "expression": lambda folder: ranged().filter(expr=expressions.random() < 0.5),
}


@pytest.mark.parametrize("build", UNSEEDED.values(), ids=UNSEEDED)
def test_what_is_unseeded_follows_the_runs_seed(build, tmp_path):
    first = ids(dataset := build(tmp_path), seed=1)
    assert ids(build(tmp_path), seed=1) == first
    assert ids(dataset, seed=2) != first
    assert not dataset.context.execution_options.preserve_order


def test_a_fixed_seed_gives_one_order_in_every_epoch_and_run():
    dataset = ranged().random_shuffle(seed=3)
    assert ids(dataset) == ids(dataset, seed=1, epoch=4) != list(range(40))


def test_a_shuffle_does_not_depend_on_the_clusters_cpus(monkeypatch):
    first = ids(ray.data.range(40).random_shuffle())
    monkeypatch.setattr("ray.data._internal.util._estimate_avail_cpus", lambda group: 3)
    assert ids(ray.data.range(40).random_shuffle()) == first


def resumed(dataset, *, then=None, care=None):
    """The ids of the batch that a new feed gives where the first has read three."""
    feeds = [
        make_loader("train", rt.RayData(each, batch_size=16), 0, True, care)
        for each in (dataset, then or dataset)
    ]
    windows = feeds[0].open(0, 0, BatchSplitter())
    for _ in range(3):
        next(windows)
    feeds[1].restore_state(feeds[0].capture_state(0))
    return list(next(feeds[1].open(0, 3, BatchSplitter())).microbatches[0].batch["id"])


def noised(dataset, **columns):
    def add_noise(batch):
        noise = np.random.default_rng().random(len(batch["id"]))
        more = {name: np.full(len(noise), value) for name, value in columns.items()}
        return batch | more | {"x": noise}

    return dataset.map_batches(add_noise)


@pytest.mark.usefixtures("local_coordinator")
class TestResuming:
    def test_augmented_values_do_no_harm(self):
        assert resumed(noised(ranged(600, 6))) == list(range(48, 64))

    def test_other_blocks_of_the_same_rows_do_no_harm(self):
        assert resumed(ranged(600, 6), then=ranged(600, 1)) == list(range(48, 64))

    def test_columns_of_text_and_of_objects_are_compared_too(self):
        def named(step):
            rows = [{"id": str(n), "price": Fraction(n, 3)} for n in range(0, 64 * step, step)]
            return ray.data.from_pandas(pd.DataFrame(rows))

        assert resumed(named(1)) == list(map(str, range(48, 64)))
        with pytest.raises(rt.ConfigError, match="before batch 4"):
            resumed(named(1), then=named(2))

    def test_a_constant_column_proves_nothing(self):
        def permuted(batch):
            return {"id": np.random.default_rng().permutation(batch["id"])}

        with pytest.raises(rt.ConfigError, match="before batch 4"):
            resumed(noised(ranged(200).map_batches(permuted), source=7))

    def test_data_that_ends_too_early_is_refused(self):
        with pytest.raises(rt.ConfigError, match="before batch 4"):
            resumed(ranged(200), then=ranged(20))

    def test_without_exact_streams_other_rows_give_a_warning(self):
        warnings = []
        care = ResumeOptions(exact_streams=False, warn=warnings.append)
        odd = ranged(200).filter(lambda row: row["id"] % 2)
        assert resumed(ranged(200), then=odd, care=care) == list(range(97, 128, 2))
        assert "may repeat some rows" in warnings[0]


def test_a_rank_fetches_only_its_own_rows_of_a_block_on_another_node():
    table, here = pa.table({"id": np.arange(10, 30)}), ray.get_runtime_context().get_node_id()
    block = Block(BlockInfo(ray.put(table), 10, 30, table.nbytes, [here]), "another node")

    block.prefetch(RankRows(8, np.arange(8) >= 5))

    assert block.fetch()[0]["id"].to_pylist() == [13, 14, 15, 21, 22, 23, 29]
    assert block.slice(21, 23)["id"].to_pylist() == [21, 22]
    assert block.slice(19, 23)["id"].to_pylist() == [19, 20, 21, 22]


def test_an_execution_whose_cpus_are_reserved_later_is_given_up(monkeypatch):
    monkeypatch.setattr(execution, "_STARVED_SECONDS", 0)
    with monkeypatch.context() as patch:  # As the cluster looked a moment before.
        patch.setattr(ray, "available_resources", ray.cluster_resources)
        patch.setattr(ray.util, "placement_group_table", dict)
        budget = execution.CpuBudget()
    groups = ray.util.placement_group_table().values()
    held = [
        b.get("CPU", 0) for g in groups if g["state"] == "CREATED" for b in g["bundles"].values()
    ]
    rest = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] - sum(held)}])
    monkeypatch.setattr(execution, "CpuBudget", lambda: budget)

    def read():
        while not running.next_blocks(0, 0).blocks:
            pass

    try:
        ray.get(rest.ready())
        running = execution.Execution(ranged(), 1)
        with pytest.raises(StreamLostError, match="taken its CPUs"):
            read()
        running.close()
    finally:
        ray.util.remove_placement_group(rest)


def facts(dataset):
    return fingerprint.dataset_facts(cloudpickle.dumps(dataset))


def test_the_fingerprint_ignores_the_folder_the_shuffle_and_augmentation(tmp_path):
    def build(folder, modulus=3):
        def flip(batch):
            return batch | {"flipped": batch["id"] * random.choice([-1, 1])}

        files = ray.data.read_parquet(folder, include_paths=True).map_batches(flip)
        return noised(files).filter(lambda row: row["id"] % modulus).random_shuffle()

    first = facts(build(folder := ray_datasets.write_ids(tmp_path / "one", 30)))
    moved = str(shutil.copytree(folder, tmp_path / "two"))

    assert None not in (first["columns"], first["first rows"], first["source bytes"])
    assert facts(build(moved)) == first
    assert facts(build(moved, 4))["first rows"] != first["first rows"]


def test_the_fingerprint_shows_differences_beyond_the_first_rows():
    few, many = ranged(2000).filter(lambda r: r["id"] < 1500), ranged(3000)
    assert facts(few)["filters"] != facts(ranged(2000).filter(lambda r: r["id"] < 1600))["filters"]
    assert (facts(few)["source rows"], facts(many)["source rows"]) == (2000, 3000)


def test_a_feed_gives_the_same_fingerprint_under_any_seed():
    data = rt.RayData(dataset := ranged().random_shuffle(), batch_size=4)
    feed = make_loader("train", data, 7, True)
    try:
        assert feed.fingerprint() == facts(dataset)
    finally:
        feed.close()
