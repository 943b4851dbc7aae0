"""Saving and resuming after an error or a lost worker, against an uninterrupted run.

The representative cases are in tests/unit/train/test_actions.py and test_error_sync.py.
"""

import fault_injection
import helpers
import pytest
from cases.error_recovery import (
    BATCHES,
    assert_failed_hook_runs_on_resume,
    assert_failed_scheduler_is_stepped_on_resume,
    assert_partial_update_is_not_saved,
    is_first_visit,
)
from ray.train import ScalingConfig
from torch.optim import lr_scheduler

import raytrainer as rt


@pytest.mark.parametrize(
    ("hook", "workers", "rank", "strategy"),
    [
        ("on_step_end", 2, 1, "ddp"),
        ("on_step_end", 2, 0, "zero1"),
        ("on_validation_end", 2, 1, "ddp"),
        ("on_validation_end", 2, 0, "zero1"),
        ("on_epoch_end", 0, 0, "ddp"),
        ("on_epoch_end", 2, 1, "ddp"),
        ("on_epoch_end", 2, 0, "zero1"),
    ],
)
def test_failed_hook_is_rolled_back_and_runs_on_resume(
    trainer, tmp_path, hook, workers, rank, strategy
):
    assert_failed_hook_runs_on_resume(trainer, tmp_path, hook, workers, rank, strategy)


@pytest.mark.parametrize(
    ("workers", "rank", "every"),
    [(0, 0, "epoch"), (2, 0, "step"), (2, 0, "epoch"), (2, 1, "step"), (2, 1, "epoch")],
)
def test_failed_scheduler_is_stepped_on_resume(trainer, tmp_path, workers, rank, every):
    assert_failed_scheduler_is_stepped_on_resume(trainer, tmp_path, workers, rank, every)


def test_failed_plateau_scheduler_is_stepped_on_resume(trainer, tmp_path):
    class Flaky(lr_scheduler.ReduceLROnPlateau):
        def step(self, value):
            super().step(value)
            if is_first_visit(tmp_path / "struck", 9):
                fault_injection.fail()

    learner = {"scheduler": lambda optimizer, _: Flaky(optimizer, patience=0)}
    with pytest.raises(rt.TrainingError, match="checkpoint of step 9 stands"):
        fault_injection.fit(trainer, name="r", learner=learner)
    resumed = fault_injection.fit(trainer, name="r", learner=learner)
    fault_injection.assert_same_end(resumed, fault_injection.fit(trainer, learner=learner))


@pytest.mark.parametrize(
    ("workers", "rank", "strategy", "saved"), [(2, None, "ddp", 3), (2, 1, "zero1", 3)]
)
def test_partly_applied_update_is_never_saved(trainer, tmp_path, workers, rank, strategy, saved):
    assert_partial_update_is_not_saved(trainer, tmp_path, workers, rank, strategy, saved)


def test_error_in_validation_under_ema_saves_the_raw_weights(trainer, tmp_path):
    def flaky(model, batch):
        return (
            fault_injection.fail()
            if is_first_visit(tmp_path / "struck", 6)
            else fault_injection.valid_step(model, batch)
        )

    with pytest.raises(rt.TrainingError, match="failed in validation after step 6"):
        fault_injection.fit(trainer, name="r", learner={"valid_step": flaky})
    fault_injection.assert_same_end(
        fault_injection.fit(trainer, name="r"), fault_injection.fit(trainer)
    )


def test_elastic_run_continues_while_replacements_keep_dying(trainer, tmp_path):
    deaths = helpers.Notes(tmp_path / "deaths")

    def model():
        if (tmp_path / "struck-1").exists() and len(deaths.rows()) < 2:
            deaths.add(1)
            fault_injection.kill()
        return helpers.linear()

    def optimizer(model):
        if deaths.rows():
            (tmp_path / "third").touch()
        return helpers.sgd(model)

    injector = fault_injection.Strike(
        tmp_path / "struck", fault_injection.kill, "on_step_end", step=2, rank=1
    )
    result = trainer(
        workers=ScalingConfig(num_workers=(1, 2)),
        recovery=rt.Recovery(max_failures=1),
        callbacks=[
            injector,
            helpers.At(4, lambda _: helpers.wait_until((tmp_path / "third").exists)),
        ],
    ).fit(helpers.learner(model=model, optimizer=optimizer), helpers.loader(24, 4))
    assert result.status == "completed"
    helpers.assert_close(result.model, helpers.plain_loop(BATCHES))
