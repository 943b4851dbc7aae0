"""Tests that a stored run finds its best checkpoint, also in the middle of an epoch."""

import helpers
import pytest
import torch

import raytrainer as rt

LOSSES = {2: float("nan"), 4: 1.0, 6: 5.0, 8: 3.0, 10: 1.0, 12: 2.0, 14: 4.0, 16: 3.0}


def valid_step(model, batch):
    rt.context().log("score", -abs(rt.context().step - 10.0))
    return torch.tensor(LOSSES[rt.context().step])


@pytest.mark.parametrize(
    ("settings", "best"),
    [({}, 4), ({"mode": "max"}, 6), ({"monitor": "valid/score", "mode": "max"}, 10)],
)
def test_best_checkpoint_of_a_stored_run_that_validates_within_epochs(trainer, settings, best):
    learner, train = helpers.learner(valid_step=valid_step), helpers.loader(32, 4)
    for epochs in (1, 2):
        configured = trainer(name="r", epochs=epochs, validate_every=rt.Every(steps=2), **settings)
        result = configured.fit(learner, train, helpers.loader(4))
    checkpoint = rt.open_run(result.path).best_checkpoint
    assert checkpoint.step == best
    expected = helpers.plain_loop([*train, *train][:best])
    helpers.assert_close(rt.load_weights(helpers.linear(), checkpoint), expected)
