"""Checks of hooks that change the weights, and of a scheduler that follows a logged value."""

import fault_injection
import helpers
import pytest
from fault_injection import Strike
from torch.optim import lr_scheduler

import raytrainer as rt


def assert_weights_of_failed_hook_are_not_saved(trainer, tmp_path, hook, change):
    """Raise in `hook` after `change`, and assert that a resume ends as an uninterrupted run."""
    shrink = rt.Callback()
    setattr(shrink, hook, lambda context: change(context.model[0].weight))
    injector = Strike(tmp_path / "struck", fault_injection.fail, hook)
    with pytest.raises(rt.TrainingError, match=r"checkpoint of step 3 stands"):
        fault_injection.fit(trainer, shrink, injector, name="r")
    resumed = fault_injection.fit(trainer, shrink, injector, name="r")
    fault_injection.assert_same_end(resumed, fault_injection.fit(trainer, shrink))


def assert_plateau_scheduler_follows_scores(trainer, source, scores, rates):
    """Log `scores` in `source`, and assert the learning rates of a run that is resumed halfway."""

    def log(context):
        context.log("score", scores[context.epoch - 1])

    def valid_step(model, batch):
        if source == "the step":
            log(rt.context())
        return helpers.mse(model, batch)

    callback = rt.Callback()
    setattr(callback, source, log)
    learner = helpers.learner(
        valid_step=valid_step, scheduler=lambda o, _: lr_scheduler.ReduceLROnPlateau(o, patience=0)
    )
    monitor = "train/score" if source == "on_epoch_end" else "valid/score"
    for epochs in (2, 4):
        runner = trainer(name="r", epochs=epochs, monitor=monitor, mode="max", callbacks=[callback])
        result = runner.fit(learner, helpers.loader(8), helpers.loader(8))
    assert rt.open_run(result.path).steps()["lr"].to_pylist() == pytest.approx(rates)
