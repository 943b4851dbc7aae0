"""Each example loss split in two ways, and random compositions of them, against the plain loop.

The representative cases are in tests/unit/global_loss/test_global_loss.py.
"""

import pytest
from cases.global_loss import QUICK_LOSSES, assert_loss_matches_plain_loop
from example_losses import LOSSES, assert_as_plain_loop, loader, make_learner
from hypothesis import HealthCheck, given, settings, strategies as st

SPLIT_LOSSES = [(loss, *split) for loss in LOSSES for split in [(2, None), (0, 3)]]


@pytest.mark.parametrize(
    ("loss", "workers", "micro"), [case for case in SPLIT_LOSSES if case not in QUICK_LOSSES]
)
def test_ordinary_loss_matches_the_plain_loop(trainer, loss, workers, micro):
    assert_loss_matches_plain_loop(trainer, loss, workers, micro)


TERMS = st.tuples(st.sampled_from(list(LOSSES)), st.sampled_from([0.1, 0.5, 1.0]))


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    terms=st.lists(TERMS.filter(lambda term: "weight=" not in term[0]), min_size=1, max_size=3),
    outer=st.sampled_from([lambda x: x, lambda x: x / 3, lambda x: (x.square() + 1).log()]),
    lengths=st.lists(st.integers(1, 4), min_size=2, max_size=20),
    batch_size=st.integers(2, 9),
    micro=st.none() | st.integers(1, 4),
    workers=st.integers(0, 3),
    strategy=st.sampled_from(["ddp", "zero1", "fsdp"]),
)
def test_composed_loss_matches_the_plain_loop(
    trainer, terms, outer, lengths, batch_size, micro, workers, strategy
):
    def loss(*parts):
        return outer(sum(factor * LOSSES[name](*parts) for name, factor in terms))

    learner = make_learner(loss, micro_batch_size=micro)
    data = loader(len(lengths), batch_size, lengths)
    result = trainer(workers=workers, strategy=strategy, checkpoints=None).fit(learner, data, data)
    assert_as_plain_loop(result, learner, data, valid=data)
