"""Truncates each file of a run in turn, and checks what a resume makes of it."""

import os
import shutil
from pathlib import Path

import helpers
import pytest

import raytrainer as rt


def steps_of(result):
    """Return the step numbers in a run's table of steps."""
    return rt.open_run(result.path).steps()["step"].to_pylist()


def truncate(path, fraction=0.5):
    """Truncate a file to a fraction of its size, and return what is left."""
    os.truncate(path, int(os.path.getsize(path) * fraction))
    return Path(path).read_bytes()


def assert_survives_truncation(trainer, tmp_path, caplog, keep_last, fraction):
    def fit(name, epochs, **settings):
        settings |= {"checkpoints": rt.Checkpoints(keep=rt.KeepLast(keep_last))}
        run_trainer = trainer(name=name, epochs=epochs, loggers=[rt.TensorBoard()], **settings)
        return run_trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())

    unbroken, run = fit("unbroken", 3), Path(fit("intact", 2).path)
    for name in ("stop.json", "metrics/mlflow.json"):
        (run / name).write_text('{"reason": "left behind"}')
    names = sorted(str(path.relative_to(run)) for path in run.rglob("*") if path.is_file())
    assert len(names) == 15 + 4 * keep_last
    if keep_last == 1:  # The other files do not depend on the number of checkpoints.
        names = [name for name in names if name.startswith("checkpoints")]
    for number, name in enumerate(names):
        copy = shutil.copytree(run, run.with_name(str(number)))
        remains = truncate(copy / name, fraction)
        caplog.clear()
        if keep_last == 1:
            with pytest.raises(rt.CheckpointError, match=f'{name}.*Restore .* if_exists="restart"'):
                fit(copy.name, 3)
            continue
        result = fit(copy.name, 3, if_exists="resume" if name == "job.json" else "auto")
        helpers.assert_same_bits(result.model, unbroken.model)
        assert rt.open_run(copy).history == unbroken.history, name
        assert steps_of(result) == list(range(7 if "steps" in name else 1, 10)), name
        repaired = name.endswith((".json", ".parquet")) or (fraction and name.endswith(".jsonl"))
        if repaired and not name.startswith(("checkpoints", "stop")):
            assert [path.read_bytes() for path in copy.glob("damaged/*")] == [remains], name
            assert [name in text and text in caplog.text for text in result.warnings] == [True]
