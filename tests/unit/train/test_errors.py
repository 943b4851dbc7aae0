"""After an error the last whole step is saved, and the message leads to the user's own code."""

import ctypes
import os
import signal
import sys
import traceback

import fault_injection
import helpers
import psutil
import pytest
import torch
import torchmetrics as tm
from ray.train import ScalingConfig
from torch.optim import lr_scheduler

import raytrainer as rt

BATCHES = list(helpers.loader(24, 4))


def assert_saved(tmp_path, step, **options):
    saved = rt.open_run(tmp_path / "runs/r").checkpoint()
    assert saved.step == step
    helpers.assert_close(
        rt.load_weights(helpers.linear(), saved), helpers.plain_loop(BATCHES[:step], **options)
    )


def due(marker, step, rank=None):
    context = rt.context()
    here = context.step == step and rank in (None, context.rank)
    return here and helpers.once(f"{marker}-{context.rank}")


@pytest.mark.parametrize(("workers", "rank"), [(0, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("every", ["step", "epoch"])
def test_a_scheduler_that_raises_is_stepped_on_resuming(trainer, tmp_path, workers, rank, every):
    class Flaky(lr_scheduler.ExponentialLR):
        def step(self):
            super().step()
            if self.last_epoch and armed and due(tmp_path / "struck", fault_injection.BEST, rank):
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


def test_a_plateau_scheduler_that_raises_is_stepped_on_resuming(trainer, tmp_path):
    class Flaky(lr_scheduler.ReduceLROnPlateau):
        def step(self, value):
            super().step(value)
            if due(tmp_path / "struck", 9):
                fault_injection.fail()

    learner = {"scheduler": lambda optimizer, _: Flaky(optimizer, patience=0)}
    with pytest.raises(rt.TrainingError, match="checkpoint of step 9 stands"):
        fault_injection.fit(trainer, name="r", learner=learner)
    resumed = fault_injection.fit(trainer, name="r", learner=learner)
    fault_injection.assert_same_end(resumed, fault_injection.fit(trainer, learner=learner))


@pytest.mark.parametrize(
    ("workers", "rank", "strategy", "saved"),
    [(0, None, "ddp", 3), (2, None, "ddp", 3), (2, 1, "zero1", 3), (2, 0, "ddp", 5)],
)
def test_a_half_applied_update_is_never_saved(trainer, tmp_path, workers, rank, strategy, saved):
    class Flaky(torch.optim.SGD):
        def step(self):
            if due(tmp_path / "struck", 5, rank):
                for parameter in self.param_groups[0]["params"]:
                    parameter.data.add_(1)
                fault_injection.fail()
            super().step()

    learner = helpers.learner(optimizer=lambda model: Flaky(model.parameters(), 0.05, 0.9))
    checkpoints = rt.Checkpoints(every=rt.Every(steps=3))
    own = trainer(name="r", workers=workers, strategy=strategy, checkpoints=checkpoints)
    with pytest.raises(rt.TrainingError, match=f"checkpoint of step {saved} stands"):
        own.fit(learner, helpers.loader(24, 4))
    assert_saved(tmp_path, saved)
    helpers.assert_close(own.fit(learner, helpers.loader(24, 4)).model, helpers.plain_loop(BATCHES))


def test_the_error_says_when_nothing_is_saved(trainer):
    with pytest.raises(rt.TrainingError, match="has no checkpoint"):
        trainer().fit(helpers.learner(step=lambda *_: fault_injection.fail()), helpers.loader())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("moment", ["in the step", "in the update", "in a hook"])
def test_a_loader_process_may_be_killed_at_any_moment(trainer, tmp_path, workers, moment):
    def strike(*_):
        if due(tmp_path / "struck", 3, 0):
            (victim,) = set(psutil.Process().children()) - set(others)
            victim.kill()
            os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WNOWAIT)

    def step(model, batch):
        if moment == "in the step":
            strike()
        return helpers.mse(model, batch)

    def optimizer(model):
        others[:] = psutil.Process().children()
        built = helpers.sgd(model)
        if moment == "in the update":
            built.register_step_post_hook(strike)
        return built

    others, callbacks = [], [helpers.At(3, strike)] * (moment == "in a hook")
    with pytest.raises(rt.TrainingError, match=r"DataLoader worker.*Killed"):
        trainer(name="r", workers=workers, callbacks=callbacks).fit(
            helpers.learner(step=step, optimizer=optimizer), helpers.loader(24, 4, num_workers=1)
        )
    assert_saved(tmp_path, 2 if moment == "in the step" else 3)


class Uncomputable(tm.MeanAbsoluteError):
    def compute(self):
        fault_injection.fail()


def looping(rank, blow=fault_injection.fail):
    def loop(training):
        training.train()
        if rank in (None, rt.context().rank):
            blow()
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
        {"loop": looping(None)},
        {"loop": looping(0)},
        {"loop": looping(0, lambda: sys.exit("the first time"))},
    ],
    ids=["train metric", "valid metric", "rule", "loop", "one loop", "exit"],
)
def test_an_error_between_steps_saves(trainer, tmp_path, workers, settings):
    with pytest.raises(rt.TrainingError, match=r"the first time.*checkpoint of step 6 stands"):
        trainer(name="r", epochs=2, workers=workers, **settings).fit(
            helpers.learner(), helpers.loader(24, 4), helpers.loader()
        )
    assert_saved(tmp_path, 6)


def test_an_error_in_a_validation_under_ema_saves_the_raw_weights(trainer, tmp_path):
    def flaky(model, batch):
        return (
            fault_injection.fail()
            if due(tmp_path / "struck", 6)
            else fault_injection.valid_step(model, batch)
        )

    with pytest.raises(rt.TrainingError, match="failed in validation after step 6"):
        fault_injection.fit(trainer, name="r", learner={"valid_step": flaky})
    fault_injection.assert_same_end(
        fault_injection.fit(trainer, name="r"), fault_injection.fit(trainer)
    )


def test_a_late_joiner_that_cannot_build_its_model_lets_the_others_save(trainer, tmp_path):
    def model():
        return fault_injection.fail() if (tmp_path / "struck-1").exists() else helpers.linear()

    strike = fault_injection.Strike(
        tmp_path / "struck", fault_injection.kill, "on_step_end", step=2, rank=1
    )
    with pytest.raises(rt.TrainingError, match=r"the first time.*checkpoint of step 2 stands"):
        trainer(name="r", workers=2, callbacks=[strike]).fit(
            helpers.learner(model=model), helpers.loader(24, 4)
        )
    assert_saved(tmp_path, 2)


def test_an_elastic_run_goes_on_while_its_spare_keeps_dying(trainer, tmp_path):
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

    strike = fault_injection.Strike(
        tmp_path / "struck", fault_injection.kill, "on_step_end", step=2, rank=1
    )
    result = trainer(
        workers=ScalingConfig(num_workers=(1, 2)),
        recovery=rt.Recovery(max_failures=1),
        callbacks=[
            strike,
            helpers.At(4, lambda _: helpers.wait_until((tmp_path / "third").exists)),
        ],
    ).fit(helpers.learner(model=model, optimizer=optimizer), helpers.loader(24, 4))
    assert result.status == "completed"
    helpers.assert_close(result.model, helpers.plain_loop(BATCHES))


def misspelt(model, batch):
    return model.wieght


@pytest.mark.parametrize("workers", [0, 2])
def test_a_traceback_begins_with_the_users_frames_and_has_none_of_ours(trainer, workers):
    with pytest.raises(rt.TrainingError) as raised:
        trainer(workers=workers).fit(helpers.learner(step=misspelt), helpers.loader())
    lines = "".join(traceback.format_exception(raised.value)).splitlines()
    frames = [line for line in lines if line.lstrip().startswith("File ")]
    assert frames[0].endswith("in misspelt")
    assert [frame for frame in frames if os.path.dirname(rt.__file__) in frame] == []
    assert len(lines) <= 25


def segfaulting(model, batch):
    return ctypes.string_at(0)


def test_a_segfault_is_named_with_its_line(trainer):
    line = segfaulting.__code__.co_firstlineno + 1
    with pytest.raises(rt.TrainingError, match=rf"(?s)Segmentation fault.*line {line} in segfault"):
        trainer(workers=1, recovery=rt.Recovery(max_failures=0)).fit(
            helpers.learner(step=segfaulting), helpers.loader()
        )


def test_a_segfault_in_the_callers_process_is_named_with_its_line(tmp_path):
    script = """
        import ctypes, helpers, raytrainer as rt
        learner = helpers.learner(step=lambda model, batch: ctypes.string_at(0))
        rt.Trainer(workers=0, loggers=[]).fit(learner, helpers.loader())
    """
    process = helpers.python(script, cwd=tmp_path)
    assert 'script.py", line 3 in <lambda>' in process.communicate()[0]
    assert process.returncode == -signal.SIGSEGV
