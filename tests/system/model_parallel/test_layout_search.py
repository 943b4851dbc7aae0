"""Random layouts, models and batches under context and tensor parallelism, against a plain loop."""

import helpers
import pytest
import split_language_models as lm
from hypothesis import HealthCheck, Phase, given, settings, strategies as st

# Each is the number of workers, of context peers and of tensor peers.
LAYOUTS = [(2, 2, 1), (3, 3, 1), (4, 4, 1), (4, 2, 1), (2, 1, 2), (3, 1, 3), (4, 1, 4), (4, 1, 2)]


@pytest.mark.parametrize("family", lm.CONFIGS)
@settings(
    max_examples=10,
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # Shrinking an example would take minutes.
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    sizes=st.sampled_from([(4, 2, 2), *LAYOUTS]),
    strategy=st.sampled_from(["ddp", "fsdp"]),
    form=st.sampled_from(list(lm.COLLATORS)),
    samples=st.integers(1, 9),
    batch_size=st.integers(1, 4),
    longest=st.integers(2, 20),
    accumulation=st.integers(1, 2),
    micro=st.none() | st.integers(1, 2),
    checkpoints=st.booleans(),
    clip_norm=st.sampled_from([0.5, None]),
)
def test_any_layout_matches_the_plain_loop(
    trainer,
    family,
    sizes,
    strategy,
    form,
    samples,
    batch_size,
    longest,
    accumulation,
    micro,
    checkpoints,
    clip_norm,
):
    train, valid = (lm.loader(form, samples, batch_size, longest, seed) for seed in (0, 1))
    learner = lm.learner(
        family,
        clip_norm=clip_norm,
        grad_accumulation=accumulation,
        micro_batch_size=micro,
        grad_checkpointing=checkpoints,
    )
    layout = lm.layout(*sizes, strategy, family)
    result = trainer(**layout, max_steps=3, epochs=1).fit(learner, train, valid)
    batches = list(train)[: 3 * accumulation]
    expected = lm.plain_loop(family, batches, clip_norm=clip_norm, accumulation=accumulation)
    helpers.assert_close(result.model, expected, 2e-5)
    assert result.metrics["valid/loss"] == pytest.approx(lm.mean_loss(expected, valid), rel=1e-5)
