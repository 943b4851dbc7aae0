"""Random combinations of data, optimizer, module, stop and workers, against the plain loop."""

import uuid

import helpers
import pytest
import torch
from custom_objects import MODULES, OPTIMIZERS, SOURCES
from hypothesis import HealthCheck, given, settings, strategies as st

import raytrainer as rt


def build_seeded(kind):
    torch.manual_seed(0)
    return MODULES[kind]()


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    source=st.sampled_from(list(SOURCES)),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    module=st.sampled_from(list(MODULES)),
    as_instance=st.booleans(),
    stop=st.integers(1, 8),
    workers=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    strategy=st.sampled_from(["ddp", "zero1", "main", "fsdp"]),
    micro=st.sampled_from([None, 3]),
)
def test_resumed_run_equals_the_plain_loop_or_is_refused(
    trainer, source, optimizer, module, as_instance, stop, workers, strategy, micro
):
    def fit(count, *callbacks):
        data = SOURCES[source]()[0]
        if source == "shards":  # Rank 0 gets all batches, so that one plain loop is the oracle.
            data = rt.Shards(
                lambda shard, make_shard=data.fn: [] if shard.rank else make_shard(shard)
            )
        model = build_seeded(module) if as_instance else MODULES[module]
        learner = helpers.learner(
            model=model, optimizer=OPTIMIZERS[optimizer], micro_batch_size=micro
        )
        options = {"workers": count, "strategy": strategy, "callbacks": callbacks}
        return trainer(name=name, epochs=3, **options).fit(learner, data)

    name, refusal = uuid.uuid4().hex, None
    if strategy == "fsdp" and optimizer in ("nested", "coupled"):
        with pytest.raises(rt.ConfigError, match="needs whole tensors"):
            fit(0)
        return
    assert fit(workers[0], helpers.stop_at(stop)).steps == stop
    try:
        result = fit(workers[1])
    except rt.ConfigError as error:
        refusal, result = str(error), fit(workers[0])
    assert refusal is None or "its Shards were split for" in refusal
    parts = {"model": MODULES[module], "optimizer": OPTIMIZERS[optimizer]}
    helpers.assert_close(
        result.model, helpers.plain_loop(SOURCES[source]()[1], epochs=3, **parts), 1e-5
    )
