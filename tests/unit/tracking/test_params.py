"""Tests that configuration objects in `params` are stored as mappings."""

from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import helpers
import pydantic
import pytest
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf

import raytrainer as rt

PLAIN = {"model": {"widths": [4, 8], "head": {"dropout": 0.1}}, "lr": 0.05}


@dataclass(slots=True)
class Head:
    dropout: float = 0.1
    hidden: str = field(default="not shown", repr=False)


@dataclass
class Model:
    widths: tuple = (4, 8)
    head: Head = field(default_factory=Head)


@dataclass
class Config:
    model: Model = field(default_factory=Model)
    lr: float = 0.05


class Validated(pydantic.BaseModel):
    model: dict = PLAIN["model"]
    lr: float = 0.05


def nested(kind, value=PLAIN):
    return kind({k: nested(kind, v) for k, v in value.items()}) if type(value) is dict else value


CONFIGS = [
    OmegaConf.create(PLAIN),
    nested(lambda values: Namespace(**values)),
    nested(lambda values: SimpleNamespace(**values)),
    nested(AttributeDict),
    nested(MappingProxyType),
    Config(),
    Validated(),
]


@pytest.fixture
def fit(trainer):
    def fit(params, **settings):
        configured = trainer(params=params, checkpoints=None, **settings)
        return rt.open_run(configured.fit(helpers.learner(), helpers.loader(8)).path)

    return fit


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: type(config).__name__)
def test_configuration_object_is_stored_as_a_mapping(fit, config):
    assert fit(config).params == PLAIN
    assert fit({"a": config, "b": [config]}).params == {"a": PLAIN, "b": [PLAIN]}


def test_omegaconf_values_are_resolved_where_they_can_be(fit):
    written = {"n": 3, "same": "${n}", "open": "???", "list": ["${n}", "${hydra:job.name}"]}
    stored = {"n": 3, "same": 3, "open": "???", "list": [3, "${hydra:job.name}"]}
    assert fit(OmegaConf.create(written)).params == stored


def test_secrets_in_configuration_objects_are_hidden(fit):
    one, two = "q8Zr41-first-Lw0x", "q8Zr41-second-Lw0x"
    services = OmegaConf.create({"note": f"uses {one}", "services": [{"api_key": one}]})
    run = fit({"config": services, "flags": Namespace(password=two)})
    assert run.params == {
        "config": {"note": "uses ***", "services": [{"api_key": "***"}]},
        "flags": {"password": "***"},
    }
    assert b"q8Zr41" not in helpers.stored_bytes(Path(run.path))


def test_what_is_no_configuration_or_contains_itself_is_refused(trainer):
    with pytest.raises(rt.ConfigError, match="params"):
        trainer(params=Config)
    cycle = Namespace()
    cycle.again = cycle
    with pytest.raises(rt.ConfigError, match="params is too large"):
        trainer(params=cycle)
