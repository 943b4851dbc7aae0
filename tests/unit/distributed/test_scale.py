"""Counts of the host exchanges, their bytes and their hops, at 4 and 16 ranks.

tests/system/exhaustive/test_scale_cases.py has the other strategies, and 64 ranks.
"""

import helpers
from cases import scale


def test_step_validation_and_save_do_not_grow_with_the_ranks(trainer):
    scale.assert_costs_do_not_grow(trainer, "ddp", 16, 4)


def test_hook_that_logs_other_numbers_on_each_rank_costs_one_more_exchange(trainer):
    class LogsRank(helpers.Counter):
        def on_step_end(self, context):
            context.log("rank", context.rank)

    assert scale.count_run(trainer, 4, 2, callbacks=[LogsRank()]).quiet_step().exchanges == 2


def test_deterministic_step_has_one_exchange(trainer):
    learner = {"micro_batch_size": 1}
    step = scale.count_run(trainer, 4, 2, learner=learner, deterministic=True).quiet_step()
    assert (step.exchanges, step.hops) == (1, scale.tree_hops(4))
