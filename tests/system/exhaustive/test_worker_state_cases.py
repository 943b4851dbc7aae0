"""Tests `context().state` under FSDP, after failed code and as the number of workers changes.

The representative cases are in tests/unit/state/test_worker_state.py.
"""

import fault_injection
import helpers
import pytest
from cases.worker_state import (
    Counting,
    assert_elastic_run_keeps_a_common_state,
    assert_failed_changes_are_rolled_back,
    assert_hidden_state_resumes,
)

import raytrainer as rt


@pytest.mark.parametrize(("workers", "strategy"), [(2, "fsdp")])
def test_hidden_state_matches_the_plain_loop_through_a_resume(trainer, workers, strategy):
    assert_hidden_state_resumes(trainer, workers, strategy)


@pytest.mark.parametrize("place", ["valid", "hook"])
def test_state_changes_of_failed_code_are_rolled_back(trainer, place):
    assert_failed_changes_are_rolled_back(trainer, place)


@pytest.mark.parametrize("fault", [fault_injection.kill, fault_injection.preempt])
@pytest.mark.parametrize(("workers", "is_replaced"), [(3, True)])
def test_elastic_run_keeps_a_state_that_all_ranks_share(
    trainer, tmp_path, monkeypatch, workers, is_replaced, fault
):
    assert_elastic_run_keeps_a_common_state(
        trainer, tmp_path, monkeypatch, workers, is_replaced, fault
    )


@pytest.mark.parametrize("is_common", [True, False])
def test_fewer_workers_after_an_epoch_keep_only_a_common_state(trainer, tmp_path, is_common):
    notes = helpers.Notes(tmp_path / "notes")

    def annealed(model, batch):
        context = rt.context()
        context.state["rank"] = 0 if is_common else context.rank
        return helpers.mse(model, batch).loss / (1 + context.state.get("steps", 0))

    for epochs, workers in ((1, 2), (2, 0)):
        run_trainer = trainer(name="r", epochs=epochs, workers=workers, callbacks=[Counting(notes)])
        result = run_trainer.fit(helpers.learner(step=annealed), helpers.loader())
    assert notes.rows()[3:] == ([(4,), (5,), (6,)] if is_common else [(1,), (2,), (3,)])
    assert ["from 2 to 1" in warning for warning in result.warnings] == [True] * (not is_common)
    assert run_trainer.replay(helpers.learner(step=annealed), helpers.loader(), 5).warnings == []
