"""The check of `if_exists` that runs on each kind of storage."""

import helpers
import pytest

import raytrainer as rt
from raytrainer.storage.files import Files


def assert_old_run_is_refused_or_moved(trainer, path):
    """Assert that "error" refuses a second run in `path`, and "restart" moves the first aside."""
    settings = {"name": "r", "storage_path": path}
    first = trainer(if_exists="error", epochs=2, **settings).fit(
        helpers.learner(), helpers.loader()
    )
    with pytest.raises(rt.ConfigError, match="exists already"):
        trainer(if_exists="error", **settings).fit(helpers.learner(), helpers.loader())
    restart = trainer(if_exists="restart", **settings)
    with pytest.raises(rt.ConfigError, match="moved aside"):
        restart.fit(helpers.learner(), helpers.loader(), resume_from=first.path)
    result = restart.fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    assert [c.step for c in rt.open_run(result.path).checkpoints] == [3]
    (name,) = set(Files.at(path).list_folders()) - {"r"}
    aside = rt.open_run((Files.at(path) / name).uri)
    assert (aside.history, aside.steps().num_rows) == (first.history, 6)
    helpers.assert_same_bits(rt.load_weights(helpers.linear(), aside.path), first.model)
