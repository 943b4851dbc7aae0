"""All-gathering weights in half precision changes no bit. The oracle is DDP on two workers."""

import autocast_models
import helpers
import pytest
import torch
from autocast_models import CAST, NOT_CAST, Linear
from thread_group import ThreadProcessGroup

import raytrainer as rt


def fit(trainer, strategy, blocks, **options):
    learner = helpers.learner(
        model=lambda: autocast_models.network(blocks, 4, 2),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        **{"precision": "bf16", **options},
    )
    strategy = rt.FSDP((Linear,)) if strategy == "fsdp" else strategy
    return trainer(workers=2, strategy=strategy).fit(learner, helpers.loader(48)).model


@pytest.mark.parametrize(
    "options", [{}, {"precision": "fp16"}, {"grad_checkpointing": (Linear,)}], ids=str
)
def test_weights_have_the_bits_that_ddp_gives(trainer, options):
    models = (fit(trainer, strategy, CAST + NOT_CAST, **options) for strategy in ("fsdp", "ddp"))
    helpers.assert_same_bits(*models)


class LateLookup(Linear):
    """Needs its weight's full precision only from step 5, and only on rank 1."""

    def compute(self, inputs):
        is_due = rt.context().step >= 5 and rt.context().rank == 1
        return self.linear(inputs) + (self.linear.weight.sum(0) if is_due else 0)


def test_a_weight_gets_its_full_precision_whenever_it_is_first_needed(trainer):
    helpers.assert_same_bits(*(fit(trainer, s, [LateLookup] * 2) for s in ("fsdp", "ddp")))


@pytest.mark.parametrize(("block", "itemsize"), [*((block, 2) for block in CAST), (Linear, 4)])
def test_a_cast_weight_is_all_gathered_in_two_bytes_unless_turned_off(
    trainer, monkeypatch, block, itemsize
):
    sizes, start = [], ThreadProcessGroup.start_all_gather

    def recorded(group, flat):
        sizes.append(flat.nbytes)
        return start(group, flat)

    monkeypatch.setattr(ThreadProcessGroup, "start_all_gather", recorded)
    fit(trainer, rt.FSDP((Linear,), autocast_gather=itemsize == 2), [block])
    norm = 2 * autocast_models.WIDTH  # Autocast leaves a LayerNorm's parameters in float32.
    others = sum(parameter.numel() for parameter in block().parameters()) - norm
    assert sizes.count(itemsize * others + 4 * norm) >= 6 * 2 * 2  # Steps, ranks and passes.


def test_changing_a_cast_weight_in_a_step_is_refused(trainer):
    class Clamping(Linear):
        def compute(self, inputs):
            if rt.context().step == 3:
                self.linear.weight.data.clamp_(-0.1, 0.1)
            return self.linear(inputs)

    with pytest.raises(rt.ConfigError, match=r"changes 1\.linear\.weight in place"):
        fit(trainer, "fsdp", [Clamping])
