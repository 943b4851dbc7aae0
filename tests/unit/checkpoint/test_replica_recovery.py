"""Kills workers that hold unique state, so that the run rolls back to an in-memory replica.

The oracle is the same run without the fault.
"""

import block_models
import helpers
import pytest
import recovery_checks
from recovery_checks import ALL_STEPS, FREQUENT_REPLICAS, fault_after_step

import raytrainer as rt


@pytest.mark.parametrize(("strategy", "rank"), [("fsdp", 0), ("zero1", 1)])
def test_lost_worker_costs_the_steps_since_the_replica(trainer, tmp_path, strategy, rank):
    recovery_checks.check_rollback_to_replica(trainer, tmp_path, strategy, rank)


class StatefulBatches:
    """Yields a list of batches, and saves its position in that list."""

    def __init__(self, batches):
        self.batches, self.position = batches, 0

    def __iter__(self):
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_replica_restores_each_ranks_loader_state(trainer, tmp_path):
    def fit(*callbacks):
        data = rt.Shards(
            lambda shard: StatefulBatches(list(helpers.loader(96, 4))[shard.rank :: 2])
        )
        settings = {"workers": 2, "recovery": FREQUENT_REPLICAS, "checkpoints": None}
        return trainer(callbacks=callbacks, **settings).fit(helpers.learner(), data)

    steps = block_models.Steps(tmp_path / "steps")
    helpers.assert_same_bits(fit(steps, fault_after_step(tmp_path, 7, 0)).model, fit().model)
    assert steps.done() == ALL_STEPS[:7] + ALL_STEPS[4:]
