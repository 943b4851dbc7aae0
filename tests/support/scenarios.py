"""What every recipe goes through: other worker counts and strategies, a resume, and a kill."""

import fault_injection
import helpers
import pytest

import raytrainer as rt

PLACES = pytest.mark.parametrize(
    ("workers", "strategy"), [(0, "ddp"), (2, "ddp"), (3, "ddp"), (2, "zero1"), (3, "fsdp")]
)


def curves(result):
    table = rt.open_run(result.path).steps()
    return table.drop_columns(["time", "samples_per_second"]).to_pylist()


def assert_same_run(result, whole):
    helpers.assert_same_bits(result.model, whole.model)
    for row, expected in zip(result.history, whole.history, strict=True):
        lost = {"partial", *row.get("partial", ())}
        assert {k: row[k] for k in row.keys() - lost} == {
            k: expected[k] for k in expected.keys() - lost
        }
    assert repr(curves(result)) == repr(curves(whole))  # NaN equals no NaN.


def resumed(trainer, *arguments, stop, callbacks=(), **settings):
    first = trainer(name="resumed", callbacks=[*callbacks, helpers.stop_at(stop)], **settings)
    assert first.fit(*arguments).steps == stop
    return trainer(name="resumed", callbacks=callbacks, **settings).fit(*arguments)


def dying(function, marker, *, step, rank=1):
    """`function`, in which one worker is killed, once."""

    def call(*arguments):
        context = rt.context()
        if (context.step, context.rank) == (step, rank) and helpers.once(marker):
            fault_injection.kill()
        return function(*arguments)

    return call
