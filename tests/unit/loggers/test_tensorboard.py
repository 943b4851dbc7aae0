"""Tests that TensorBoard's own reader finds the values of the run's steps table."""

import os

import helpers
import pytest
from mlflow_queries import stored_losses
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrainer as rt


def test_tensorboard_reads_each_point_once_across_a_resume(trainer):
    for epochs in (1, 2):
        configured = trainer(name="r", epochs=epochs, loggers=[rt.TensorBoard(every_steps=1)])
        result = configured.fit(helpers.learner(), helpers.loader(), helpers.loader())
    reader = EventAccumulator(os.path.join(result.path, "tensorboard")).Reload()
    read = [(point.step, point.value) for point in reader.Scalars("step/loss")]
    assert read == [pytest.approx(point) for point in stored_losses(result.path)]
    assert [point.step for point in reader.Scalars("valid/loss")] == [3, 6]
