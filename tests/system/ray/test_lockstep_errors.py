"""An error on one rank ends a run whose other ranks wait in the step's own collective."""

import block_models
import helpers
import pytest
import torch
import torch.distributed as dist
from cases.batch_norm import assert_error_between_layers_ends_the_run

import raytrainer as rt


def test_error_frees_ranks_that_wait_in_the_collective(trainer):
    def step(model, batch):
        if (rt.context().rank, rt.context().step) == (1, 2):
            raise KeyError("mine")
        dist.all_reduce(batch[0].sum(0))
        return helpers.mse(model, batch)

    with pytest.raises(rt.TrainingError, match="mine") as caught:
        trainer(workers=2).fit(helpers.learner(step=step, lockstep=True), helpers.loader(24))
    assert caught.value.rank == 1


def test_collective_over_uneven_microbatches_is_named_as_the_cause(trainer):
    def step(model, batch):
        gathered = [torch.empty_like(batch[0]) for _ in range(2)]
        dist.all_gather(gathered, batch[0])
        return helpers.mse(model, batch)

    with pytest.raises(rt.TrainingError, match=r"uneven, with \[4, 3\] samples"):
        trainer(workers=2, recovery=rt.Recovery(max_failures=0)).fit(
            helpers.learner(step=step, lockstep=True), helpers.loader(15)
        )


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("how", ["lockstep"])
def test_error_between_two_batch_norm_layers_does_not_hang(trainer, how, backward):
    assert_error_between_layers_ends_the_run(trainer, how, backward)


def test_fsdp_saves_the_last_step_after_an_error(trainer):
    def step(model, batch):
        torch.distributed.all_reduce(count := torch.ones(()))
        if (rt.context().step, rt.context().rank) == (3, 1):
            raise KeyError(count.item())
        return helpers.mse(model, batch)

    learner, data = block_models.learner(step=step, lockstep=True), helpers.loader(24)
    with pytest.raises(rt.TrainingError, match=r"KeyError: 2.0.*step 2 stands"):
        trainer(workers=2, strategy="fsdp").fit(learner, data)
