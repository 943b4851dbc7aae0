"""Reads the declared dependencies, and trains as the suites of the oldest and newest torch do."""

import ast
import re
import sys
import tomllib
from importlib.metadata import distributions

import gpus
import helpers
import torch.distributed as dist
from packaging.requirements import Requirement
from packaging.version import Version
from torch import nn

import raytrainer as rt

_PROJECT = tomllib.loads((helpers.ROOT / "pyproject.toml").read_text())["project"]
DECLARED = {entry.name: entry.specifier for entry in map(Requirement, _PROJECT["dependencies"])}


def installed(name):
    """Return an installed distribution, and not the copy of it that importing Ray exposes."""
    return next(distributions(name=name, path=[path for path in sys.path if "/ray/" not in path]))


def bound(name, operator):
    """Return the version that pyproject.toml has after `operator` for a dependency."""
    (version,) = (each.version for each in DECLARED[name] if each.operator == operator)
    return Version(version)


def assert_resume_matches_a_plain_loop(trainer, strategy):
    """Stop two workers in the middle of an epoch, and resume with three."""

    def model():
        return nn.Sequential(nn.BatchNorm1d(16), gpus.block_network())

    def step(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    data, events = gpus.loader(60), helpers.Events()
    learner = helpers.learner(model=model, step=step, clip_norm=0.5)
    settings = {"name": "r", "epochs": 2, "strategy": strategy, "progress": events}
    trainer(workers=2, callbacks=[helpers.stop_at(3)], **settings).fit(learner, data)
    result = trainer(workers=3, **settings).fit(learner, data)
    assert [(start.step, start.workers) for start in events.of(rt.RunStarted)] == [(0, 2), (3, 3)]
    expected = helpers.plain_loop(data, model=model, step=step, epochs=2, before=clip)
    helpers.assert_close(result.model, expected)


def assert_nccl_has_what_the_simulator_has():
    """Check the real `ProcessGroupNCCL`, which only a GPU can construct, for what we call on it."""
    simulator = ast.parse((helpers.ROOT / "tests/fakecuda/fakecuda/nccl.py").read_text())
    (simulated,) = (n for n in simulator.body if getattr(n, "name", "") == "ProcessGroupNCCL")
    methods = {node.name for node in simulated.body if isinstance(node, ast.FunctionDef)}
    methods |= {node.targets[0].id for node in simulated.body if isinstance(node, ast.Assign)}
    source = "".join(p.read_text() for p in (helpers.ROOT / "raytrainer/distributed").glob("*.py"))
    used = methods & set(re.findall(r'(?:backend\.|\), "|backend, ")(\w+)', source))
    assert used >= {"abort", "allreduce", "eager_connect_single_device"}
    assert used - set(dir(dist.ProcessGroupNCCL)) == set()
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.blocking = 1
    assert options.config.blocking == 1
