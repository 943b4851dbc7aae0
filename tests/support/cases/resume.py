"""A run with every kind of state, and assertions that stopped runs resume."""

import helpers
import torchmetrics as tm
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import raytrainer as rt


def full_learner(**overrides):
    """Return a learner with dropout, AdamW, a scheduler and an EMA."""

    def scheduler(optimizer, total):
        return lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=total)

    fields = {
        "model": helpers.noisy_model,
        "optimizer": helpers.adamw,
        "scheduler": scheduler,
        "ema": 0.9,
    }
    return helpers.learner(**fields | overrides)


def noisy(samples=32, **options):
    """Return a shuffling loader of randomly augmented samples."""
    return DataLoader(helpers.Noisy(samples), 8, shuffle=True, **options)


def fit_full(trainer, *, stop=None, learner=None, num_workers=0, **settings):
    """Fit with every kind of state, and stop after step `stop` if it is given."""
    callbacks = [helpers.Counter(), *([helpers.stop_at(stop)] if stop else [])]
    settings = {"epochs": 2, "metrics": {"mae": tm.MeanAbsoluteError()}, **settings}
    return trainer(callbacks=callbacks, **settings).fit(
        learner or full_learner(), noisy(num_workers=num_workers), noisy(12)
    )


def assert_resume_matches_the_unbroken_run(trainer, workers, num_workers, stop, strategy):
    """Stop after step `stop` and resume, to the bits and the history of the unbroken run."""
    settings = {"workers": workers, "num_workers": num_workers, "strategy": strategy}
    unbroken = fit_full(trainer, **settings)
    first = fit_full(trainer, name="r", stop=stop, **settings)
    resumed = fit_full(trainer, name="r", **settings)
    assert (first.status, first.steps, resumed.status) == ("interrupted", stop, "completed")
    helpers.assert_same_bits(resumed.model, unbroken.model)
    assert resumed.history == unbroken.history
    assert rt.open_run(resumed.path).steps()["step"].to_pylist() == list(range(1, 9))


def truncated(data):
    """Return the bytes without their end."""
    return data[:-9]


def garbled(data):
    """Return the bytes with one replaced and one added."""
    return data[:-9] + b"7" + data[-8:] + b"7"


def assert_falls_back_after_damage(trainer, tmp_path, caplog, file, damage):
    """Damage a file of the last checkpoint. The run must resume from the one before it."""

    def fit(steps, **settings):
        every = rt.Checkpoints(every=rt.Every(steps=2))
        run_trainer = trainer(name="r", max_steps=steps, checkpoints=every, **settings)
        return run_trainer.fit(helpers.learner(), helpers.loader(16, 2))

    path = tmp_path / fit(4).checkpoint_path / file
    path.write_bytes(damage(path.read_bytes()))
    events = helpers.Events()
    result = fit(8, progress=events)
    assert events.of(rt.RunStarted)[0].step == 2
    assert str(path) in caplog.text
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(16, 2)))
