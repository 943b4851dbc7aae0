"""Tests training, validating and resuming on `RayData` against a plain loop over the same rows.

Kills, predictions and rejected resumes are tested in tests/system/ray.
"""

from collections import Counter

import helpers
import pytest
import ray_datasets
from ray_datasets import consecutive_batches, equivalent_loader, noting_step, ranged, steps_in

import raytrainer as rt

pytestmark = pytest.mark.usefixtures("pool")


@pytest.fixture
def notes(tmp_path):
    return helpers.Notes(tmp_path / "notes")


def test_steps_are_consecutive_rows_and_match_a_plain_loop(trainer, notes):
    train = rt.RayData(ranged(23, blocks=5), batch_size=7)
    valid = rt.RayData(ranged(11, blocks=2), batch_size=5)

    result = trainer(workers=3, epochs=2).fit(
        helpers.learner(step=noting_step(notes)), train, valid
    )

    rows = notes.rows()
    assert steps_in(notes) == consecutive_batches(23, 7) * 2
    assert Counter(row[3] for row in rows if row[0] and row[2] == 1) == {0: 3, 1: 2, 2: 2}
    assert sorted(row[-1] for row in rows if not row[0]) == sorted([*range(11)] * 2)
    expected = helpers.plain_loop(equivalent_loader(23, 7), epochs=2)
    helpers.assert_close(result.model, expected)
    loss = helpers.mse(expected, next(iter(equivalent_loader(11, 11)))).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(loss, rel=1e-5)
    helpers.wait_until(lambda: not ray_datasets.coordinators())


def test_mid_epoch_resume_trains_each_row_once(trainer, notes):
    learner = helpers.learner(step=noting_step(notes))
    data = rt.RayData(ranged(320, blocks=7), batch_size=16)

    trainer(name="r", workers=2, callbacks=[helpers.stop_at(12)]).fit(learner, data)
    result = trainer(name="r").fit(learner, data)

    assert sorted(row[-1] for row in notes.rows()) == list(range(320))
    assert steps_in(notes) == consecutive_batches(320, 16)
    helpers.assert_close(result.model, helpers.plain_loop(equivalent_loader(320, 16)))


def test_non_dataset_is_rejected():
    with pytest.raises(rt.ConfigError, match=r"use a ray\.data\.Dataset"):
        rt.RayData([1, 2], batch_size=2)
