"""Tests of data, storage and secrets that depend on each worker being a process of its own."""

import itertools
import logging
import sys

import helpers
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.memory import MemoryFileSystem
from job_variants import assert_workers_record_the_identity
from ray.train import ScalingConfig
from secret_leaks import assert_known_secrets_are_not_stored
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import raytrainer as rt


class Verbose(Dataset):
    """Prints and logs a line for each sample that it reads."""

    def __len__(self):
        return 22

    def __getitem__(self, index):
        print("reading", index)
        print(f"error {index}", file=sys.stderr)
        logging.getLogger("mine").warning(f"logged {index}.")
        return helpers.regression()[index]


def test_output_of_a_loader_process_reaches_the_terminal_and_the_log(trainer, tmp_path, capsys):
    result = trainer(name="r", workers=2).fit(
        helpers.learner(), DataLoader(Verbose(), 8, num_workers=1)
    )
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    shown, log = capsys.readouterr().out, (tmp_path / "runs/r/experiment.log").read_text()
    for index in range(22):
        assert (f"reading {index}\n" in shown, f"error {index}\n" in shown) == (True, True)
        assert (f"reading {index}\n" in log, f"logged {index}." in log) == (True, True)


def test_large_tensors_are_mapped_from_the_object_store(trainer):
    class Located(TensorDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            with open("/proc/self/maps") as maps:
                spans = [line.split()[0] for line in maps if "plasma" in line]
            ranges = [range(*(int(end, 16) for end in span.split("-"))) for span in spans]
            return any(self.tensors[0].data_ptr() in addresses for addresses in ranges)

    data = DataLoader(Located(torch.zeros(600_000, 4)), 4)
    shared = trainer(workers=2).predict(helpers.learner(predict_step=lambda _, batch: batch), data)
    assert shared.tolist() == [True] * 4


@pytest.mark.parametrize("shared", [0, 8], ids=["from the start", "after the first batch"])
def test_stream_of_objects_that_splits_itself_by_rank_is_refused(trainer, shared):
    class Sample:
        def __init__(self, number):
            self.number = number

    class Splitting(IterableDataset):
        def __iter__(self):
            share = range(shared + dist.get_rank(), 32, dist.get_world_size())
            return map(Sample, itertools.chain(range(shared), share))

    learner = helpers.learner(step=lambda model, batch: model.weight.sum(), lockstep=True)
    with pytest.raises(rt.ConfigError, match="read different samples"):
        trainer(workers=2).fit(learner, DataLoader(Splitting(), 8, collate_fn=list))


def test_filesystem_that_the_workers_do_not_share_is_refused(trainer):
    run_trainer = trainer(workers=2, storage_path="/own", storage_filesystem=MemoryFileSystem())
    with pytest.raises(rt.ConfigError, match="worker 0 does not find the run /own"):
        run_trainer.fit(helpers.learner(), helpers.loader())


@pytest.mark.parametrize(
    ("workers", "message"),
    [
        (9, "9 workers with 1 CPU each, but the cluster has 8 CPU"),
        (ScalingConfig(num_workers=1, use_gpu=True), "1 GPU each, but the cluster has .* 0 GPU"),
    ],
)
def test_more_workers_than_the_cluster_can_hold_are_refused(cluster, tmp_path, workers, message):
    trainer = rt.Trainer(workers=workers, storage_path=tmp_path, loggers=[], progress="none")
    with pytest.raises(rt.ConfigError, match=message):
        trainer.fit(helpers.learner(), helpers.loader())


def test_secret_in_a_workers_environment_is_not_stored(trainer, tmp_path, monkeypatch):
    assert_known_secrets_are_not_stored(trainer, tmp_path, monkeypatch, workers=2)


def test_workers_and_the_driver_agree_on_the_identity(trainer, tmp_path):
    assert_workers_record_the_identity(trainer, tmp_path, "dataset")
