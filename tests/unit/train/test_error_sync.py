"""After an error the last complete step is saved, and the message leads to the user's code.

The oracle is an uninterrupted run, or the plain loop.
"""

import os
import sys
import traceback

import fault_injection
import helpers
import pytest
import torchmetrics as tm
from cases.error_recovery import (
    assert_failed_scheduler_is_stepped_on_resume,
    assert_killed_loader_process_saves,
    assert_partial_update_is_not_saved,
    assert_saved,
)

import raytrainer as rt


@pytest.mark.parametrize(("workers", "rank", "every"), [(0, 0, "step")])
def test_failed_scheduler_is_stepped_on_resume(trainer, tmp_path, workers, rank, every):
    assert_failed_scheduler_is_stepped_on_resume(trainer, tmp_path, workers, rank, every)


@pytest.mark.parametrize(
    ("workers", "rank", "strategy", "saved"), [(0, None, "ddp", 3), (2, 0, "ddp", 5)]
)
def test_partly_applied_update_is_never_saved(trainer, tmp_path, workers, rank, strategy, saved):
    assert_partial_update_is_not_saved(trainer, tmp_path, workers, rank, strategy, saved)


def test_error_says_when_there_is_no_checkpoint(trainer):
    with pytest.raises(rt.TrainingError, match="has no checkpoint"):
        trainer().fit(helpers.learner(step=lambda *_: fault_injection.fail()), helpers.loader())


@pytest.mark.parametrize("workers", [0])
@pytest.mark.parametrize("moment", ["in the step", "in the update", "in a hook"])
def test_killed_loader_process_saves_the_last_complete_step(trainer, tmp_path, workers, moment):
    assert_killed_loader_process_saves(trainer, tmp_path, workers, moment)


class Uncomputable(tm.MeanAbsoluteError):
    def compute(self):
        return super().compute() if rt.context().is_trial else fault_injection.fail()


def failing_loop(rank, fault=fault_injection.fail):
    def loop(training):
        training.train()
        if rank in (None, rt.context().rank):
            fault()
        training.validate()
        training.train()

    return loop


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "settings",
    [
        {"metrics": {"train/mae": Uncomputable()}},
        {"metrics": {"valid/mae": Uncomputable()}},
        {"early_stopping": lambda history: fault_injection.fail()},
        {"loop": failing_loop(None)},
        {"loop": failing_loop(0)},
        {"loop": failing_loop(0, lambda: sys.exit("the first time"))},
    ],
    ids=["train metric", "valid metric", "stopping rule", "loop", "loop on one rank", "exit"],
)
def test_error_between_steps_saves_a_checkpoint(trainer, tmp_path, workers, settings):
    with pytest.raises(rt.TrainingError, match=r"the first time.*checkpoint of step 6 stands"):
        trainer(name="r", epochs=2, workers=workers, **settings).fit(
            helpers.learner(), helpers.loader(24, 4), helpers.loader()
        )
    assert_saved(tmp_path, 6)


def test_survivors_save_when_a_replacement_cannot_build_its_model(trainer, tmp_path):
    def model():
        return fault_injection.fail() if (tmp_path / "struck-1").exists() else helpers.linear()

    injector = fault_injection.Strike(
        tmp_path / "struck", fault_injection.kill, "on_step_end", step=2, rank=1
    )
    with pytest.raises(rt.TrainingError, match=r"the first time.*checkpoint of step 2 stands"):
        trainer(name="r", workers=2, callbacks=[injector]).fit(
            helpers.learner(model=model), helpers.loader(24, 4)
        )
    assert_saved(tmp_path, 2)


def misspelt(model, batch):
    return model.wieght


@pytest.mark.parametrize("workers", [0, 2])
def test_traceback_starts_in_user_code_and_hides_library_frames(trainer, workers):
    with pytest.raises(rt.TrainingError) as raised:
        trainer(workers=workers).fit(helpers.learner(step=misspelt), helpers.loader())
    lines = "".join(traceback.format_exception(raised.value)).splitlines()
    frames = [line for line in lines if line.lstrip().startswith("File ")]
    assert frames[0].endswith("in misspelt")
    assert [frame for frame in frames if os.path.dirname(rt.__file__) in frame] == []
    assert len(lines) <= 25
