"""Ray datasets for the tests, and a run through every kind of break that two Rays must pass."""

import os
import signal

import helpers
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from ray import cloudpickle

import raytrainer as rt
from raytrainer.data.ray_data import seeded_plan


def features():
    """A function that gives ids their inputs and targets. It is local, so tasks import no torch."""

    def with_features(batch):
        inputs = np.sin(batch["id"][:, None] * np.arange(1, 5)).astype(np.float32)
        return {"id": batch["id"], "x": inputs, "y": inputs[:, :2] * inputs[:, 2:]}

    return with_features


def featured(dataset):
    return dataset.map_batches(features())


def ranged(rows, blocks):
    return featured(ray.data.range(rows, override_num_blocks=blocks))


def ids(dataset, seed=0, epoch=0):
    """The ids in the order that a run with this seed gives them."""
    copy = seeded_plan.seeded_copy(cloudpickle.dumps(dataset), seed, epoch)
    return [row["id"] for row in copy.iter_rows()]


def write_ids(folder, rows, files=3):
    folder.mkdir(parents=True)
    for number, ids in enumerate(np.array_split(np.arange(rows), files)):
        pq.write_table(pa.table({"id": ids}), folder / f"{number}.parquet")
    return str(folder)


def noting_step(notes):
    def step(model, batch):
        context = rt.context()
        for row in batch["id"].tolist():
            notes.add(int(model.training), context.epoch, context.step, context.rank, row)
        return helpers.mse(model, (batch["x"], batch["y"]))

    return step


def steps_in(notes):
    """The set of rows that each step has trained on, in any attempt."""
    steps = {}
    for training, _, step, _, row in notes.rows():
        if training:
            steps.setdefault(step, set()).add(row)
    return [steps[step] for step in sorted(steps)]


def coordinators():
    actors = ray._private.state.actors().values()
    return [a for a in actors if a["ActorClassName"] == "DataCoordinator" and a["State"] != "DEAD"]


def kill_once(step, marker, victims, rank=0):
    def kill(_):
        if helpers.once(marker):
            for pid in victims():
                os.kill(pid, signal.SIGKILL)

    return helpers.At(step, kill, rank=rank)


def kill_worker(step, marker, rank=0):
    return kill_once(step, marker, lambda: [os.getpid()], rank)


def kill_coordinator(step, marker):
    return kill_once(step, marker, lambda: [each["Pid"] for each in coordinators()])


def assert_breaks_change_nothing(trainer, folder):
    """A stop, another worker count, a killed worker and a killed coordinator, in two epochs."""
    files = write_ids(folder / "files", 100)

    def fit(name, **settings):
        kept = featured(ray.data.read_parquet(files)).filter(lambda row: row["id"] % 5 != 0)
        notes = helpers.Notes(folder / f"{name}.notes")
        learner = helpers.learner(
            model=helpers.noisy_model, step=noting_step(notes), micro_batch_size=3
        )
        own = trainer(name=name, epochs=2, deterministic=True, **settings)
        return own.fit(learner, rt.RayData(kept.random_shuffle(), batch_size=8)), steps_in(notes)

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
