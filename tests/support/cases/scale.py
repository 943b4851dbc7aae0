"""Runs whose communication is counted at several worker counts, and the bounds on it."""

import math
from unittest import mock

import helpers
import torch
from exchange_counts import STEPS, ExchangeCounts
from torch import nn

import raytrainer as rt
from raytrainer.utils import validation

SAMPLES_PER_RANK = 2
# A pickled integer takes one to nine bytes, and a message has a few counts that follow the ranks.
SPARE_BYTES = 64


class OwnGradients(rt.Strategy):
    """Updates each worker with its own gradients, and averages the weights only when asked to."""

    shares_gradients = replicated = False

    def agree(self, peers):
        for parameter in peers.model.parameters():
            peers.all_reduce(parameter.data.div_(peers.world_size))


SETTINGS = {
    "ddp": {"strategy": "ddp"},
    "zero1": {"strategy": "zero1"},
    "main": {"strategy": "main"},
    "custom": {"strategy": OwnGradients()},
    "fsdp": {"strategy": "fsdp"},
    "hybrid": {"strategy": rt.FSDP(replicas=2)},
}
SHARDED = ("fsdp", "hybrid")
HAVE_SHARDED_STATE = ("zero1", "main", *SHARDED)


class CallCounter(nn.Module):
    """Passes its input on, and counts its calls in a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += self.training
        return inputs


def model_with_buffer():
    """Return two linear layers with a buffer that each step changes."""
    return nn.Sequential(nn.Linear(4, 8), CallCounter(), nn.Linear(8, 2))


def model_with_batch_norm():
    """Return two linear layers with BatchNorm between them."""
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


def logging_step(model, batch):
    """Return the mean squared error, and log the mean prediction."""
    output = helpers.mse(model, batch)
    rt.context().log("mean", output.preds.mean())
    return output


def absolute_error(output):
    """Return the mean absolute error, as a metric function."""
    return (output.preds - output.targets).abs().mean()


def count_run(trainer, workers, ranks_per_machine, *, learner=None, data=None, **settings):
    """Train with logged values, a metric function and a logging callback, and return the counts.

    The run ends with a validation and a save. As in a large run, the outputs are too large to be
    stored for a metric that is a mean.
    """
    batch_size = SAMPLES_PER_RANK * workers
    learner = {"model": model_with_buffer, "step": logging_step} | (learner or {})
    settings = {
        "metrics": {"error": absolute_error},
        "callbacks": [helpers.Counter()],
        # The first save also tells every rank the addresses of all the others.
        "checkpoints": rt.Checkpoints(every=rt.Every(steps=STEPS // 2)),
        # A save does more once there are replicas, so the clock must not decide when they begin.
        "recovery": rt.Recovery(spare_every=rt.Every(steps=STEPS // 3)),
    } | settings
    with (
        mock.patch.object(validation, "METRIC_SMALL_OUTPUT_BYTES", 0),
        ExchangeCounts().counting(ranks_per_machine) as counts,
    ):
        trainer(workers=workers, epochs=1, **settings).fit(
            helpers.learner(**learner),
            data if data is not None else helpers.loader(STEPS * batch_size, batch_size),
            helpers.loader(batch_size, batch_size),
        )
    return counts


def tree_hops(members):
    """Return the hops up and down a binary tree whose two halves swap their results."""
    return 2 * math.ceil(math.log2(members)) - 1


def assert_step_does_not_grow(small, large, workers, ranks_per_machine, exchanges=1):
    """Assert that a quiet step on `workers` ranks costs what it does on four, except in depth."""
    before, step = small.quiet_step(), large.quiet_step()
    assert before.exchanges == step.exchanges == exchanges
    assert (before.hops, step.hops) == (exchanges * tree_hops(4), exchanges * tree_hops(workers))
    assert step.network_hops == exchanges * tree_hops(workers / ranks_per_machine)
    assert step.largest_message <= before.largest_message + SPARE_BYTES
    assert step.tensor_collectives <= before.tensor_collectives


def assert_at_most_linear(small, large, workers, kind, all_gathers=False):
    """Assert that a save or a validation on `workers` ranks costs each as much as on four.

    With `all_gathers`, the bytes that each rank handles may grow in proportion to the ranks.
    """
    before, cost = small.cost(kind, STEPS), large.cost(kind, STEPS)
    assert 0 < cost.exchanges <= before.exchanges
    assert cost.hops <= cost.exchanges * tree_hops(workers)
    assert cost.tensor_collectives <= before.tensor_collectives
    growth = workers / 4 if all_gathers else 1
    assert cost.largest_message <= before.largest_message * growth + SPARE_BYTES
    assert cost.total_bytes / (workers - 1) <= before.total_bytes / 3 * growth + 2 * SPARE_BYTES


def assert_costs_do_not_grow(trainer, name, workers, ranks_per_machine):
    """Assert the bounds on a step, a validation and a save, under the settings called `name`."""
    # Under FSDP, `on_step_end` may use any parameter, which costs exchanges of its own.
    settings = SETTINGS[name] | ({"callbacks": []} if name in SHARDED else {})
    small = count_run(trainer, 4, 2, **settings)
    large = count_run(trainer, workers, ranks_per_machine, **settings)
    assert_step_does_not_grow(small, large, workers, ranks_per_machine)
    if name not in SHARDED:  # FSDP pads this small model's shards to at least one row.
        assert large.quiet_step().tensor_bytes == small.quiet_step().tensor_bytes
    assert_at_most_linear(small, large, workers, "validation")
    # To place the replicas of sharded state, every rank learns all ranks' sizes and free memory.
    assert_at_most_linear(small, large, workers, "save", all_gathers=name in HAVE_SHARDED_STATE)


def assert_running_statistics_are_in_the_status(trainer, workers, ranks_per_machine):
    """Assert that ranks which run whole batches need no exchange for BatchNorm's statistics."""

    def count(workers, ranks_per_machine):
        data = rt.WholeBatches(helpers.loader(STEPS * workers * SAMPLES_PER_RANK, SAMPLES_PER_RANK))
        learner = {"model": model_with_batch_norm, "grad_accumulation": workers}
        return count_run(trainer, workers, ranks_per_machine, learner=learner, data=data)

    large = count(workers, ranks_per_machine)
    assert_step_does_not_grow(count(4, 2), large, workers, ranks_per_machine)


def assert_global_batch_norm_has_fixed_rounds(trainer, workers, ranks_per_machine):
    """Assert one exchange for a layer in each direction, one to end the passes, and the status."""
    learner = {"model": model_with_batch_norm}
    small = count_run(trainer, 4, 2, learner=learner)
    large = count_run(trainer, workers, ranks_per_machine, learner=learner)
    assert_step_does_not_grow(small, large, workers, ranks_per_machine, exchanges=4)
