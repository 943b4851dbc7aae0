"""FSDP with user code that needs real processes. The oracle is the same run under DDP."""

import autocast_models
import block_models
import helpers
import torch
import torch.distributed as dist

import raytrainer as rt


def test_ranks_may_run_different_blocks_before_the_steps_own_collective(trainer):
    class Routed(block_models.Net):
        def body(self, hidden):
            is_rerouted = (rt.context().step, rt.context().rank) == (6, 0)
            for number in (0, 2, 2) if is_rerouted else (0, 1, 2):
                hidden = self.blocks[number](hidden)
            dist.all_reduce(torch.ones(1))
            return hidden

    learner = block_models.learner(model=Routed, lockstep=True)
    results = (
        trainer(workers=2, strategy=s).fit(learner, helpers.loader(64)) for s in ("fsdp", "ddp")
    )
    helpers.assert_close(*(result.model for result in results))


def test_torchscript_and_vmap_get_a_weight_that_was_gathered_in_half_precision(trainer):
    """Ranks on threads would share the lock that autocast holds while this gathers a weight."""

    class Scripted(autocast_models.Linear):
        def compute(self, inputs):
            unit = torch.jit.CompilationUnit("def product(x, w):\n    return x @ w\n")
            return unit.product(inputs, self.linear.weight)

    learner = helpers.learner(
        model=lambda: autocast_models.network([Scripted, autocast_models.Vectorized], 4, 2),
        precision="bf16",
    )
    results = (
        trainer(workers=2, strategy=s).fit(learner, helpers.loader()) for s in ("fsdp", "ddp")
    )
    helpers.assert_same_bits(*(result.model for result in results))
