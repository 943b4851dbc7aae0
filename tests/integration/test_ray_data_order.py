"""Tests that a Ray dataset's row order is seeded, and that a resume notices another order.

The datasets are executed from this process, without a trainer or a coordinator actor.
"""

from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
from ray.data import expressions
from ray_datasets import ids

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.ray_data import ExecutionLostError, data_coordinator, execution
from raytrainer.data.ray_data.block_reader import Block, RankRows
from raytrainer.data.ray_data.execution import BlockInfo
from raytrainer.data.resume.source import ResumeOptions

pytestmark = [
    pytest.mark.usefixtures("ray_data_in_this_process"),
    pytest.mark.filterwarnings("ignore:Use 'expr'"),
]


@pytest.fixture
def local_coordinator(monkeypatch):
    """Run each loader's coordinator in this process, which saves starting an actor."""

    class LocalCoordinator:
        def __init__(self, dataset):
            self.blocks, self._coordinator = self, data_coordinator.DataCoordinator(dataset)

        def remote(self, *arguments):
            return ray.put(self._coordinator.blocks(*arguments))

    monkeypatch.setattr(data_coordinator, "start", LocalCoordinator)


def ranged(rows=40, blocks=2):
    return ray.data.range(rows, override_num_blocks=blocks)


def csv_files(folder, **options):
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
    "files": lambda folder: csv_files(folder, shuffle="files"),
    "FileShuffleConfig": lambda folder: csv_files(folder, shuffle=ray.data.FileShuffleConfig()),
    "expression": lambda folder: ranged().filter(expr=expressions.random() < 0.5),
}


@pytest.mark.parametrize("build", UNSEEDED.values(), ids=UNSEEDED)
def test_unseeded_operator_follows_the_run_seed(build, tmp_path):
    first = ids(dataset := build(tmp_path), seed=1)
    assert ids(build(tmp_path), seed=1) == first
    assert ids(dataset, seed=2) != first
    assert not dataset.context.execution_options.preserve_order


def test_fixed_seed_gives_one_order_in_every_epoch_and_run():
    dataset = ranged().random_shuffle(seed=3)
    assert ids(dataset) == ids(dataset, seed=1, epoch=4) != list(range(40))


def test_shuffle_does_not_depend_on_the_cpu_count(monkeypatch):
    first = ids(ray.data.range(40).random_shuffle())
    monkeypatch.setattr("ray.data._internal.util._estimate_avail_cpus", lambda group: 3)
    assert ids(ray.data.range(40).random_shuffle()) == first


def ids_after_resume(dataset, *, then=None, options=None):
    """Read three batches, resume a new loader (on `then`, if given), and return its first ids."""
    loaders = [
        make_loader("train", rt.RayData(source, batch_size=16), 0, True, options)
        for source in (dataset, then or dataset)
    ]
    step_batches = loaders[0].open(0, 0, BatchSplitter())
    for _ in range(3):
        next(step_batches)
    loaders[1].restore_state(loaders[0].capture_state(0))
    return list(next(loaders[1].open(0, 3, BatchSplitter())).microbatches[0].batch["id"])


def with_noise(dataset, **columns):
    """Add a column of unseeded noise, and the given constant columns."""

    def add_noise(batch):
        noise = np.random.default_rng().random(len(batch["id"]))
        more = {name: np.full(len(noise), value) for name, value in columns.items()}
        return batch | more | {"x": noise}

    return dataset.map_batches(add_noise)


@pytest.mark.usefixtures("local_coordinator")
class TestResuming:
    def test_random_augmentation_is_accepted(self):
        assert ids_after_resume(with_noise(ranged(600, 6))) == list(range(48, 64))

    def test_same_rows_in_other_blocks_are_accepted(self):
        assert ids_after_resume(ranged(600, 6), then=ranged(600, 1)) == list(range(48, 64))

    def test_text_and_object_columns_are_compared(self):
        def named(step):
            rows = [{"id": str(n), "price": Fraction(n, 3)} for n in range(0, 64 * step, step)]
            return ray.data.from_pandas(pd.DataFrame(rows))

        assert ids_after_resume(named(1)) == list(map(str, range(48, 64)))
        with pytest.raises(rt.ConfigError, match="before batch 4"):
            ids_after_resume(named(1), then=named(2))

    def test_constant_column_does_not_hide_a_new_order(self):
        def permuted(batch):
            return {"id": np.random.default_rng().permutation(batch["id"])}

        with pytest.raises(rt.ConfigError, match="before batch 4"):
            ids_after_resume(with_noise(ranged(200).map_batches(permuted), source=7))

    def test_data_that_ends_too_early_is_rejected(self):
        with pytest.raises(rt.ConfigError, match="before batch 4"):
            ids_after_resume(ranged(200), then=ranged(20))

    def test_other_rows_only_warn_without_exact_streams(self):
        warnings = []
        options = ResumeOptions(exact_streams=False, warn=warnings.append)
        odd = ranged(200).filter(lambda row: row["id"] % 2)
        assert ids_after_resume(ranged(200), then=odd, options=options) == list(range(97, 128, 2))
        assert "may repeat some rows" in warnings[0]


def test_rank_fetches_only_its_rows_of_a_remote_block():
    table, here = pa.table({"id": np.arange(10, 30)}), ray.get_runtime_context().get_node_id()
    block = Block(BlockInfo(ray.put(table), 10, 30, table.nbytes, [here]), "another node")

    block.prefetch(RankRows(8, np.arange(8) >= 5))

    assert block.fetch()[0]["id"].to_pylist() == [13, 14, 15, 21, 22, 23, 29]
    assert block.slice(21, 23)["id"].to_pylist() == [21, 22]
    assert block.slice(19, 23)["id"].to_pylist() == [19, 20, 21, 22]


def test_execution_fails_when_its_cpus_are_reserved_later(monkeypatch):
    monkeypatch.setattr(execution, "_STARVED_SECONDS", 0)
    with monkeypatch.context() as patch:  # As the cluster looked a moment before.
        patch.setattr(ray, "available_resources", ray.cluster_resources)
        patch.setattr(ray.util, "placement_group_table", dict)
        budget = execution.CpuBudget()
    groups = ray.util.placement_group_table().values()
    reserved = [
        b.get("CPU", 0) for g in groups if g["state"] == "CREATED" for b in g["bundles"].values()
    ]
    remainder = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] - sum(reserved)}])
    monkeypatch.setattr(execution, "CpuBudget", lambda: budget)

    def read():
        while not started.next_blocks(0, 0).blocks:
            pass

    try:
        ray.get(remainder.ready())
        started = execution.Execution(ranged(), 1)
        with pytest.raises(ExecutionLostError, match="taken its CPUs"):
            read()
        started.close()
    finally:
        ray.util.remove_placement_group(remainder)
