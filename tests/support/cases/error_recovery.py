"""Checks that a run saves after an error, and resumes to the uninterrupted run's result."""

import os

import fault_injection
import helpers
import psutil
import pytest
import torch
from fault_injection import BEST, Strike
from torch.optim import lr_scheduler

import raytrainer as rt


def assert_failed_hook_runs_on_resume(trainer, tmp_path, hook, workers, rank, strategy):
    """Raise in `hook` on `rank`, and assert that the resumed run ends as an uninterrupted one."""
    settings = {"workers": workers, "strategy": strategy}
    injector = Strike(tmp_path / "struck", fault_injection.fail, hook, rank=rank)
    with pytest.raises(rt.TrainingError, match="the first time"):
        fault_injection.fit(trainer, injector, fault_injection.Stateful(), name="r", **settings)
    assert rt.open_run(tmp_path / "runs/r").checkpoint().step == BEST
    resumed = fault_injection.fit(
        trainer, injector, fault_injection.Stateful(), name="r", **settings
    )
    fault_injection.assert_same_end(
        resumed, fault_injection.fit(trainer, fault_injection.Stateful(), **settings)
    )


BATCHES = list(helpers.loader(24, 4))


def assert_saved(tmp_path, step, **options):
    """Assert that the run `r` has saved `step` last, with the plain loop's weights."""
    saved = rt.open_run(tmp_path / "runs/r").checkpoint()
    assert saved.step == step
    helpers.assert_close(
        rt.load_weights(helpers.linear(), saved), helpers.plain_loop(BATCHES[:step], **options)
    )


def is_first_visit(marker, step, rank=None):
    """Return whether this rank is in `step` for the first time, and is `rank` if that is given."""
    context = rt.context()
    is_here = context.step == step and rank in (None, context.rank)
    return is_here and helpers.once(f"{marker}-{context.rank}")


def assert_failed_scheduler_is_stepped_on_resume(trainer, tmp_path, workers, rank, every):
    """Raise in the scheduler, and assert that the resumed run ends as an uninterrupted one."""

    class Flaky(lr_scheduler.ExponentialLR):
        def step(self):
            super().step()
            if (
                self.last_epoch
                and armed
                and is_first_visit(tmp_path / "struck", fault_injection.BEST, rank)
            ):
                fault_injection.fail()

    learner = {"scheduler": lambda optimizer, _: Flaky(optimizer, 0.9), "schedule_every": every}
    armed = True
    with pytest.raises(rt.TrainingError, match=r"the first time.*checkpoint of step 6 stands"):
        fault_injection.fit(trainer, name="r", learner=learner, workers=workers)
    armed = False
    resumed = fault_injection.fit(trainer, name="r", learner=learner, workers=workers)
    fault_injection.assert_same_end(
        resumed, fault_injection.fit(trainer, learner=learner, workers=workers)
    )


def assert_killed_loader_process_saves(trainer, tmp_path, workers, moment):
    """Kill rank 0's DataLoader process in step 3, and assert which step is saved."""

    def kill_loader(*_):
        if is_first_visit(tmp_path / "struck", 3, 0):
            (victim,) = set(psutil.Process().children()) - set(other_children)
            victim.kill()
            os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WNOWAIT)

    def step(model, batch):
        if moment == "in the step":
            kill_loader()
        return helpers.mse(model, batch)

    def optimizer(model):
        other_children[:] = psutil.Process().children()
        built = helpers.sgd(model)
        if moment == "in the update":
            built.register_step_post_hook(kill_loader)
        return built

    other_children, callbacks = [], [helpers.At(3, kill_loader)] * (moment == "in a hook")
    with pytest.raises(rt.TrainingError, match=r"DataLoader worker.*Killed"):
        trainer(name="r", workers=workers, callbacks=callbacks).fit(
            helpers.learner(step=step, optimizer=optimizer), helpers.loader(24, 4, num_workers=1)
        )
    assert_saved(tmp_path, 2 if moment == "in the step" else 3)


def assert_partial_update_is_not_saved(trainer, tmp_path, workers, rank, strategy, saved):
    """Raise halfway through an update on `rank`, and assert which step is saved."""

    class Flaky(torch.optim.SGD):
        def step(self):
            if is_first_visit(tmp_path / "struck", 5, rank):
                for parameter in self.param_groups[0]["params"]:
                    parameter.data.add_(1)
                fault_injection.fail()
            super().step()

    learner = helpers.learner(optimizer=lambda model: Flaky(model.parameters(), 0.05, 0.9))
    checkpoints = rt.Checkpoints(every=rt.Every(steps=3))
    runner = trainer(name="r", workers=workers, strategy=strategy, checkpoints=checkpoints)
    with pytest.raises(rt.TrainingError, match=f"checkpoint of step {saved} stands"):
        runner.fit(learner, helpers.loader(24, 4))
    assert_saved(tmp_path, saved)
    helpers.assert_close(
        runner.fit(learner, helpers.loader(24, 4)).model, helpers.plain_loop(BATCHES)
    )
