"""A small model with a tensor-parallel plan, for tests of the driver that must really train."""

import helpers
from torch import nn

import raytrainer as rt

PLAN = {"0": "colwise", "2": "rowwise"}
TWO_PEERS = rt.TensorParallel(2, PLAN)


def model():
    """Return an MLP that fits `helpers.regression`."""
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def learner(**overrides):
    """Return `helpers.learner` with that model."""
    return helpers.learner(model=model, **overrides)


def assert_matches_plain_loop(trained, batches, epochs=1):
    """Check a trained model against a plain loop over `batches`."""
    helpers.assert_close(trained, helpers.plain_loop(batches, model=model, epochs=epochs), 1e-4)
