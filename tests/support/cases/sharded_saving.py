"""Checks that a run under FSDP resumes after damage."""

from pathlib import Path

import block_models
import helpers

import raytrainer as rt

SHARDED = {"workers": 3, "strategy": "fsdp"}


def assert_damage_falls_back(trainer, name, workers=3):
    """Damage the file that matches `name`, and assert a resume from the checkpoint before."""
    settings = SHARDED | {"name": "r", "workers": workers}
    first = trainer(epochs=2, **settings).fit(block_models.learner(), data := helpers.loader())
    (path,) = Path(first.checkpoint_path).glob(name)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    events = helpers.Events()
    result = trainer(epochs=3, progress=events, **settings).fit(block_models.learner(), data)
    assert events.of(rt.RunStarted)[0].step == 3
    helpers.assert_close(result.model, block_models.plain_loop(data, epochs=3), 2e-5)
