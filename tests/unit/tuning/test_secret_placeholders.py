"""Tests how secrets in a search space are replaced by placeholders, and restored."""

import uuid

import pytest
from ray import tune

import raytrainer as rt
from raytrainer.tuning.secrets import Secrets


def random_secret():
    return f"v{uuid.uuid4().hex}"


def test_only_secrets_are_hidden_and_a_choice_keeps_its_length():
    secrets, keys = Secrets(), [random_secret(), random_secret()]
    space = {"lr": tune.uniform(0, 1), "sizes": (1, [2]), "eos_token": tune.grid_search(["</s>"])}
    assert secrets.hide(space) == space
    hidden = secrets.hide({"api_key": tune.choice(keys)})["api_key"].categories
    assert secrets.reveal(hidden) == keys
    for key in keys:
        assert key not in str(hidden)
        assert key.encode().hex() not in str(hidden)


def test_stored_placeholder_takes_the_current_value_of_its_key(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := random_secret())
    stored, later = Secrets().hide({"hub": token}), Secrets()
    with pytest.raises(rt.ConfigError, match="which the space lacks"):
        later.reveal(stored)
    assert later.hide({"hub": None}) == later.reveal(stored) == {"hub": None}
