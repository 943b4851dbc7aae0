"""Tests that a sweep's trials get the secrets in its space, and that no stored file holds one."""

import pickle
import uuid
from argparse import Namespace

import helpers
import pytest
from pyarrow.fs import FileSelector, S3FileSystem
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

import raytrainer as rt
from raytrainer.storage.files import Files

QUIET = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none", "name": "sweep"}


def random_secret():
    return f"v{uuid.uuid4().hex}"


def leaked(secrets, stored):
    """Return the secrets that `stored` holds as text or, as in Tune's JSON, in hexadecimal."""
    return [s for s in secrets if s.encode() in stored or s.encode().hex().encode() in stored]


def test_trials_get_secrets_across_a_resume_and_no_file_holds_one(cluster, tmp_path, monkeypatch):
    token, rotated, first, second, login, inner, sampled = secrets = [
        random_secret() for _ in range(7)
    ]
    plain = {"max_tokens": 8, "tokenizer": "bert-base", "pad_token": "[PAD]", "sort_key": "size"}
    monkeypatch.setenv("HF_TOKEN", token)
    (tmp_path / "seen").mkdir()

    def build(config):
        (tmp_path / "seen" / config["db"]["password"]).write_bytes(pickle.dumps(config))
        if config["db"]["password"] == second and helpers.once(tmp_path / "failed"):
            error = PermissionError(f"401 for {config['hub']}")
            error.request = {"header": config["hub"]}
            raise error
        return helpers.learner(), helpers.loader(), helpers.loader()

    def expected(hub, password):
        config = {"hub": hub, "db": {"password": password}, "data": f"https://me:{login}@host/x"}
        return config | plain | {"options": Namespace(api_key=inner), "my_secret": sampled + login}

    def sweep(hub):
        space = expected(hub, tune.grid_search([first, second]))
        space["my_secret"] = tune.sample_from(lambda config: sampled + config["data"][11:44])
        return rt.Trainer(storage_path=tmp_path / "runs", **QUIET).sweep(build, space)

    def seen(password):
        return pickle.loads((tmp_path / "seen" / password).read_bytes())

    def stored():
        return helpers.stored_bytes(tmp_path / "runs") + str([*tmp_path.glob("runs/**/*")]).encode()

    (error,) = sweep(token).errors
    assert ("PermissionError: 401 for ***" in str(error), leaked(secrets, stored())) == (True, [])
    assert (seen(first), seen(second)) == (expected(token, first), expected(token, second))

    monkeypatch.setenv("HF_TOKEN", rotated)
    grid = sweep(rotated)
    assert (grid.num_errors, seen(second)) == (0, expected(rotated, second))
    assert [result.config["db"]["password"] for result in grid] == [first, second]
    assert leaked(secrets, stored()) == []
    params = rt.open_run(grid[0].path).params
    assert params.items() >= (plain | {"hub": "***", "data": "https://host/x"}).items()


def test_scheduler_that_holds_a_secret_is_rejected(cluster, tmp_path):
    keys = [random_secret(), random_secret()]
    scheduler = PopulationBasedTraining(hyperparam_mutations={"api_key": keys})
    with pytest.raises(rt.ConfigError, match="scheduler holds a secret"):
        rt.Trainer(storage_path=tmp_path, **QUIET).sweep(
            lambda config: (), {"api_key": tune.choice(keys)}, scheduler=scheduler
        )
    assert leaked(keys, helpers.stored_bytes(tmp_path)) == []


def test_storage_password_is_not_stored_with_a_sweep(cluster, s3, tmp_path):
    def build(config):
        if config["fails"] and helpers.once(tmp_path / "failed"):
            raise ValueError("not yet")
        return helpers.learner(), helpers.loader(), helpers.loader()

    trainer, space = (
        rt.Trainer(storage_path=s3, **QUIET),
        {"fails": tune.grid_search([False, True])},
    )
    assert trainer.sweep(build, space).num_errors == 1
    grid = trainer.sweep(build, space)
    for result in grid:
        assert isinstance(pickle.loads(pickle.dumps(result.checkpoint.filesystem)), S3FileSystem)
        weights = rt.load_weights(helpers.linear(), result.checkpoint)
        helpers.assert_close(weights, helpers.plain_loop(helpers.loader()))
    files = Files.at(s3)
    entries = files.fs.get_file_info(FileSelector(files.root, recursive=True))
    stored = b"".join(files.fs.open_input_file(e.path).read() for e in entries if e.is_file)
    assert (b"RaytrainerTrial" in stored, leaked(["s3-password"], stored)) == (True, [])
