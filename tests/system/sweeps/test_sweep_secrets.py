"""A sweep's trials get its secrets, and none of Tune's files does."""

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
from raytrainer.tuning.secrets import Secrets

QUIET = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none", "name": "sweep"}


def fresh():
    return f"v{uuid.uuid4().hex}"


def leaked(secrets, stored):
    """Tune keeps pickles in its JSON files as hexadecimal text."""
    return [s for s in secrets if s.encode() in stored or s.encode().hex().encode() in stored]


def test_trials_get_the_secrets_also_after_a_resume_and_no_file_has_one(
    cluster, tmp_path, monkeypatch
):
    token, rotated, first, second, login, inner, sampled = secrets = [fresh() for _ in range(7)]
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


def test_a_space_without_secrets_stays_as_it_is_and_a_choice_keeps_its_length():
    secrets, keys = Secrets(), [fresh(), fresh()]
    space = {"lr": tune.uniform(0, 1), "sizes": (1, [2]), "eos_token": tune.grid_search(["</s>"])}
    assert secrets.hide(space) == space
    hidden = secrets.hide({"api_key": tune.choice(keys)})["api_key"].categories
    assert (leaked(keys, str(hidden).encode()), secrets.reveal(hidden)) == ([], keys)


def test_a_stored_placeholder_takes_the_value_that_its_place_has_now(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := fresh())
    stored, later = Secrets().hide({"hub": token}), Secrets()
    with pytest.raises(rt.ConfigError, match="which the space lacks"):
        later.reveal(stored)
    assert later.hide({"hub": None}) == later.reveal(stored) == {"hub": None}


def test_a_scheduler_that_holds_one_is_refused(cluster, tmp_path):
    keys = [fresh(), fresh()]
    scheduler = PopulationBasedTraining(hyperparam_mutations={"api_key": keys})
    with pytest.raises(rt.ConfigError, match="scheduler holds a secret"):
        rt.Trainer(storage_path=tmp_path, **QUIET).sweep(
            lambda config: (), {"api_key": tune.choice(keys)}, scheduler=scheduler
        )
    assert leaked(keys, helpers.stored_bytes(tmp_path)) == []


@pytest.mark.slow
def test_the_storages_password_is_not_stored_with_a_sweep(cluster, s3, tmp_path):
    def build(config):
        if config["fails"] and helpers.once(tmp_path / "failed"):
            raise ValueError("not yet")
        return helpers.learner(), helpers.loader(), helpers.loader()

    own, space = rt.Trainer(storage_path=s3, **QUIET), {"fails": tune.grid_search([False, True])}
    assert own.sweep(build, space).num_errors == 1
    grid = own.sweep(build, space)
    for result in grid:
        assert isinstance(pickle.loads(pickle.dumps(result.checkpoint.filesystem)), S3FileSystem)
        weights = rt.load_weights(helpers.linear(), result.checkpoint)
        helpers.assert_close(weights, helpers.plain_loop(helpers.loader()))
    files = Files.at(s3)
    found = files.fs.get_file_info(FileSelector(files.root, recursive=True))
    stored = b"".join(files.fs.open_input_file(e.path).read() for e in found if e.is_file)
    assert (b"RaytrainerTrial" in stored, leaked(["s3-password"], stored)) == (True, [])
