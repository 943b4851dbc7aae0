"""Tests how `context_parallel` and `tensor_parallel` are validated, read, recorded and reused."""

import json
from pathlib import Path

import helpers
import numpy as np
import pytest
import split_mlp
import yaml
from ray.train import ScalingConfig
from split_mlp import PLAN, TWO_PEERS

import raytrainer as rt
from raytrainer import config
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.settings.stored import settings_yaml

BOTH = {"context_parallel": 2, "tensor_parallel": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context_parallel": 0}, "context_parallel=0"),
        ({"context_parallel": None}, "context_parallel=None"),
        ({"tensor_parallel": True}, "tensor_parallel=True"),
        ({"tensor_parallel": PLAN}, r"rt.TensorParallel\(size, plan\)"),
        ({"workers": 0, "context_parallel": 2}, "workers=0: context_parallel=2 needs several"),
        ({"workers": 6, **BOTH}, "context_parallel=2 with tensor_parallel=2 use a multiple of 4"),
        ({"workers": ScalingConfig(num_workers=(2, 4)), **BOTH}, r"workers=\(2, 4\): each bound"),
        ({"workers": ScalingConfig(num_workers=(4, 6)), **BOTH}, r"workers=\(4, 6\): each bound"),
        ({"strategy": "zero1", "tensor_parallel": 2}, "strategy='zero1': under tensor_parallel"),
        ({"strategy": rt.Strategy(), "context_parallel": 2}, "strategy='Strategy'"),
        ({"deterministic": True, "context_parallel": 2}, "deterministic=True: context_parallel"),
        (
            {"workers": 4, "tensor_parallel": 2, "strategy": rt.FSDP(replicas=4)},
            "FSDP.replicas=4: it must divide workers / tensor_parallel, which is 2",
        ),
        ({"tp_size": 2}, "Use tensor_parallel"),
        ({"context_parallel_degree": 2}, "Use context_parallel"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(rt.ConfigError, match=message):
        rt.Trainer(**settings)


def test_what_cannot_run_split_is_refused_by_the_call(trainer):
    split, learner = trainer(workers=2, context_parallel=2), helpers.learner(lockstep=True)
    with pytest.raises(rt.ConfigError, match="lockstep=True: under context_parallel=2"):
        split.fit(learner, helpers.loader())
    assert "lockstep=True" in split.check(learner, helpers.loader()).findings[0].message
    with pytest.raises(rt.ConfigError, match="device='cpu:0': it trains in this process"):
        trainer(workers=None, device="cpu:0", **BOTH).predict(helpers.learner(), helpers.loader())


@pytest.mark.parametrize(
    ("world", "local", "message"), [(6, 2, "multiple of 4 workers,"), (12, 3, "on each machine")]
)
def test_a_launcher_must_start_whole_sets(world, local, message):
    peers = PeerLayout(context=2, tensor=2)
    peers.check_launcher(8, 2)
    peers.check_launcher(8, None)
    with pytest.raises(rt.ConfigError, match=message):
        peers.check_launcher(world, local)


@pytest.mark.parametrize(
    ("given", "expected"), [(np.int64(2), rt.TensorParallel(2)), (TWO_PEERS, TWO_PEERS)]
)
def test_the_workers_get_both_settings(given, expected):
    trainer = rt.Trainer(workers=12, context_parallel=3, tensor_parallel=given)
    worker_config = trainer._worker_config(helpers.learner())
    assert (worker_config.context_parallel, worker_config.tensor_parallel) == (3, expected)


@pytest.mark.parametrize(
    ("default", "flags", "expected"),
    [
        (1, ["--tensor_parallel", "2"], 2),
        (1, ["--tensor_parallel.size", "2"], rt.TensorParallel(2)),
        (1, ["--tensor_parallel", "{size: 2, plan: {0: colwise, 2: rowwise}}"], TWO_PEERS),
        (2, ["--tensor_parallel.plan", "{0: colwise, 2: rowwise}"], TWO_PEERS),
        (TWO_PEERS, ["--tensor_parallel", "4"], rt.TensorParallel(4, PLAN)),
        (TWO_PEERS, ["--tensor_parallel.plan", "null"], rt.TensorParallel(2)),
        (
            TWO_PEERS,
            ["--tensor_parallel.plan.model.head", "replicate"],
            rt.TensorParallel(2, PLAN | {"model.head": "replicate"}),
        ),
    ],
)
def test_flags_override_the_size_and_the_plan_separately(default, flags, expected):
    assert rt.Trainer.from_cli(flags, tensor_parallel=default).tensor_parallel == expected


@pytest.mark.parametrize(
    "setting",
    [
        2,
        rt.TensorParallel(2),
        rt.TensorParallel(2, {"*.key": "colwise", "embed_tokens": "embedding_rowwise", **PLAN}),
    ],
)
def test_stored_settings_are_read_back(tmp_path, setting):
    path = tmp_path / "settings.yaml"
    path.write_text(settings_yaml(rt.Trainer(context_parallel=3, tensor_parallel=setting)))
    trainer = rt.Trainer.from_config(path)
    assert (trainer.context_parallel, trainer.tensor_parallel) == (3, setting)


def test_the_layout_is_recorded_and_may_change_at_a_resume(trainer):
    data = helpers.loader()
    trainer(name="r", epochs=1).fit(split_mlp.learner(), data)
    split = trainer(name="r", epochs=2, workers=2, tensor_parallel=TWO_PEERS)
    result = split.fit(split_mlp.learner(), data)
    split_mlp.assert_matches_plain_loop(result.model, data, epochs=2)
    recorded = json.loads((Path(result.path) / "run.json").read_text())["settings"]
    assert recorded["tensor_parallel"] == f"TensorParallel(size=2, plan={PLAN})"
    stored = yaml.safe_load((Path(result.path) / "settings.yaml").read_text())
    assert stored["tensor_parallel"] == {"size": 2, "plan": PLAN}
    assert trainer(name="r", epochs=2).fit(split_mlp.learner(), data).steps == result.steps


def test_a_run_from_before_these_settings_resumes_without_a_note(trainer, monkeypatch):
    recorded_settings, events = config._recorded_settings, helpers.Events()
    with monkeypatch.context() as patch:
        patch.setattr(
            config,
            "_recorded_settings",
            lambda settings: {
                k: v for k, v in recorded_settings(settings).items() if k not in BOTH
            },
        )
        trainer(name="r", epochs=1).fit(helpers.learner(), helpers.loader())
    result = trainer(name="r", epochs=2, progress=events).fit(helpers.learner(), helpers.loader())
    lines = [*result.warnings, *map(str, events.of(rt.LogLine))]
    assert not [line for line in lines if "_parallel" in line]


@pytest.mark.parametrize("workers", [2, 4])
def test_the_debugging_tools_work_with_a_split_trainer(trainer, workers):
    settings = {"workers": workers, "tensor_parallel": rt.TensorParallel(workers, PLAN)}
    split, learner, data = trainer(name="r", **settings), split_mlp.learner(), helpers.loader()
    report = split.check(learner, data)
    assert report.ok, report
    assert any("ran unsplit" in note for note in report.notes) == (workers > 2)
    assert len(split.find_lr(learner, data, high=0.01, steps=10).losses) == 10
    assert trainer(fast_dev_run=True, **settings).fit(learner, data).steps == 1
    loss = rt.open_run(split.fit(learner, data).path).steps()["loss"][1].as_py()
    assert split.replay(learner, data, 2).loss == pytest.approx(loss, rel=1e-4)
