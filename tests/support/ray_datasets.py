"""Builds Ray datasets for the tests, and records which rows each step trains on."""

import os
import signal

import helpers
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
from ray import cloudpickle
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt
from raytrainer.data.ray_data import seeded_plan


def features():
    """Return a function that adds inputs and targets to a batch of ids.

    The function is nested so that it is pickled by value, and Ray's tasks need not import torch.
    """

    def with_features(batch):
        inputs = np.sin(batch["id"][:, None] * np.arange(1, 5)).astype(np.float32)
        return {"id": batch["id"], "x": inputs, "y": inputs[:, :2] * inputs[:, 2:]}

    return with_features


def featured(dataset):
    """Add the columns `x` and `y` to a dataset of ids."""
    return dataset.map_batches(features())


def ranged(rows, blocks):
    """Return a dataset of the ids 0 to `rows` - 1, with inputs and targets."""
    return featured(ray.data.range(rows, override_num_blocks=blocks))


def equivalent_loader(rows, batch_size):
    """Return a `DataLoader` with the inputs and targets of `ranged(rows, ...)`."""
    columns = features()({"id": np.arange(rows)})
    return DataLoader(TensorDataset(*(torch.from_numpy(columns[k]) for k in "xy")), batch_size)


def consecutive_batches(rows, batch_size):
    """Return the set of ids in each batch of an unshuffled epoch."""
    return [set(range(rows)[n : n + batch_size]) for n in range(0, rows, batch_size)]


def ids(dataset, seed=0, epoch=0):
    """Return the ids in the order in which a run with this seed reads them."""
    copy = seeded_plan.seeded_copy(cloudpickle.dumps(dataset), seed, epoch)
    return [row["id"] for row in copy.iter_rows()]


def write_ids(folder, rows, files=3):
    """Write consecutive ids to several Parquet files, and return their folder."""
    folder.mkdir(parents=True)
    for number, ids in enumerate(np.array_split(np.arange(rows), files)):
        pq.write_table(pa.table({"id": ids}), folder / f"{number}.parquet")
    return str(folder)


def noting_step(notes):
    """Return a step that notes (is training, epoch, step, rank, id) for each of its rows."""

    def step(model, batch):
        context = rt.context()
        for row in batch["id"].tolist():
            notes.add(int(model.training), context.epoch, context.step, context.rank, row)
        return helpers.mse(model, (batch["x"], batch["y"]))

    return step


def steps_in(notes):
    """Return the set of ids that each step has trained on, over all its attempts."""
    steps = {}
    for training, _, step, _, row in notes.rows():
        if training:
            steps.setdefault(step, set()).add(row)
    return [steps[step] for step in sorted(steps)]


def coordinators():
    """Return Ray's records of the live `DataCoordinator` actors."""
    actors = ray._private.state.actors().values()
    return [a for a in actors if a["ActorClassName"] == "DataCoordinator" and a["State"] != "DEAD"]


def kill_once(step, marker, victims, rank=0):
    """Return a callback that kills the pids `victims()` the first time that `step` ends."""

    def kill(_):
        if helpers.once(marker):
            for pid in victims():
                os.kill(pid, signal.SIGKILL)

    return helpers.At(step, kill, rank=rank)


def kill_worker(step, marker, rank=0):
    return kill_once(step, marker, lambda: [os.getpid()], rank)


def kill_coordinator(step, marker):
    return kill_once(step, marker, lambda: [actor["Pid"] for actor in coordinators()])


def assert_interruptions_change_nothing(trainer, folder):
    """Assert that a stop, a new worker count and two kills give the uninterrupted run's bits."""
    files = write_ids(folder / "files", 100)

    def fit(name, **settings):
        filtered = featured(ray.data.read_parquet(files)).filter(lambda row: row["id"] % 5 != 0)
        notes = helpers.Notes(folder / f"{name}.notes")
        learner = helpers.learner(
            model=helpers.noisy_model, step=noting_step(notes), micro_batch_size=3
        )
        data = rt.RayData(filtered.random_shuffle(), batch_size=8)
        result = trainer(name=name, epochs=2, deterministic=True, **settings).fit(learner, data)
        return result, steps_in(notes)

    unbroken, expected = fit("unbroken")
    stopped, _ = fit("broken", workers=3, callbacks=[helpers.stop_at(3)])
    kills = [kill_worker(6, folder / "worker"), kill_coordinator(12, folder / "coordinator")]
    resumed, steps = fit("broken", workers=2, callbacks=kills)

    assert (stopped.status, stopped.steps, resumed.status) == ("interrupted", 3, "completed")
    assert (folder / "worker").exists()
    assert (folder / "coordinator").exists()
    for epoch in (expected[:10], expected[10:]):
        assert sorted(row for step in epoch for row in step) == [n for n in range(100) if n % 5]
    assert expected[:10] != expected[10:]
    assert steps == expected
    helpers.assert_same_bits(resumed.model, unbroken.model)
