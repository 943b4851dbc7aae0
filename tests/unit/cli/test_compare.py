"""Tests `raytrainer compare`, `ls --json` and `show` on a sweep."""

import json
import shutil
import subprocess
import sys

import helpers
import pytest
import torch
from helpers import cli_in_process

import raytrainer as rt

LOSSES = {"a": [0.5, 0.3, 0.4], "[b]\u202e": [0.2, 0.6, 0.7], "c": [float("nan")] * 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a folder whose `runs/` holds the runs that the tests compare."""
    folder = tmp_path_factory.mktemp("compared")
    quiet = {"storage_path": folder / "runs", "workers": 0, "loggers": [], "progress": "none"}
    for seed, (note, losses) in enumerate(LOSSES.items()):
        params = {"note": note, "same": 1, "nested": {"width": 2 + seed // 2}}
        metrics = {"score": lambda output, seed=seed: seed}
        run_trainer = rt.Trainer(
            name="abc"[seed], seed=seed, epochs=3, params=params, metrics=metrics, **quiet
        )
        run_trainer.fit(
            helpers.learner(valid_step=helpers.scripted(losses)),
            helpers.loader(),
            helpers.loader(2),
        )
    rt.Trainer(name="unvalidated", **quiet).fit(helpers.learner(), helpers.loader())
    other = {"metrics": {"valid/hits": lambda output: 1}, "monitor": "valid/hits", "mode": "max"}
    rt.Trainer(name="other", max_steps=1, **other, **quiet).fit(
        helpers.learner(), helpers.loader(), helpers.loader()
    )
    shutil.copytree(folder / "runs/other", folder / "runs/alien")
    history = folder / "runs/alien/metrics/history.jsonl"
    history.write_text(history.read_text().replace("/loss", "/error"))
    return folder


def as_json(*arguments, cwd):
    """Run a command with `--json`, and parse its output strictly."""
    return json.loads(
        cli_in_process(*arguments, "--json", cwd=cwd).stdout, parse_constant=pytest.fail
    )


def test_best_run_comes_first_and_a_run_without_a_value_last(folder):
    ranking = as_json("compare", "c", "a", "b", "runs/a", cwd=folder)
    assert [list(entry.values())[:4] for entry in ranking] == [
        ["b", "completed", 0.2, 3],
        ["a", "completed", 0.3, 6],
        ["c", "completed", None, None],
    ]
    assert ranking[1]["params"] == {"note": "a", "same": 1, "nested": {"width": 2}}


@pytest.mark.parametrize(("columns", "setting"), [(120, "nested.width  seed"), (40, "seed=1")])
def test_compare_shows_differing_settings_and_curves(folder, monkeypatch, columns, setting):
    monkeypatch.setenv("COLUMNS", str(columns))
    shown = cli_in_process("compare", "a", "b", "c", cwd=folder).stdout
    assert setting in shown
    assert (r"[b]\u202e" in shown, "same" in shown, "\x1b" in shown) == (True, False, False)
    curves = "".join(line[6:] for line in shown.splitlines() if {"┤", "│"} & set(line))
    assert (curves.count("1"), curves.count("2")) == (3, 3)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["a", "b", "c", "--metric", "valid/score", "--mode", "max"], ["c", "b", "a"]),
        (["a", "other", "--metric", "valid/hits"], ["other", "a"]),
        (["unvalidated", "a"], ["a", "unvalidated"]),
    ],
)
def test_compare_ranks_by_another_metric(folder, arguments, names):
    ranking = as_json("compare", *arguments, cwd=folder)
    assert [entry["name"] for entry in ranking] == names
    assert ranking[1]["best"] is not None or "other" in names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "unvalidated", "alien"], "no metric in common"),
        (["compare", "a", "other"], "monitor valid/loss, valid/hits: choose among"),
        (["compare", "a", "--metric", "valid/nope"], "No run has the metric 'valid/nope'"),
        (["compare", "a", "--metric", "valid/score"], "Give --mode max or --mode min"),
        (["compare", "a", "--mode", "best"], "--mode='best'"),
        (["compare", "a", "nowhere"], "is not a run"),
        (["profile", "a"], "a is not running: completed"),
    ],
)
def test_compare_error_is_one_line_on_stderr(folder, arguments, message):
    done = cli_in_process(*arguments, cwd=folder)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_ls_json_lists_runs(folder, tmp_path):
    first, _, third, *_ = as_json("ls", cwd=folder)
    columns = ("name", "status", "steps", "valid_loss")
    assert [first[key] for key in columns] == ["a", "completed", 9, 0.4]
    assert third["valid_loss"] is None
    assert as_json("ls", ".", cwd=tmp_path) == []


def test_sweep_of_the_first_release_is_shown_and_compared():
    sweep = helpers.ROOT / "tests/runs/sweep-1"
    trials = [rt.open_run(path) for path in sweep.glob("trial-*")]
    bests = sorted((min(row["valid/loss"] for row in run.history), run.name) for run in trials)
    ranking = as_json("compare", sweep, cwd=sweep)
    assert [(entry["best"], entry["name"]) for entry in ranking] == bests
    assert as_json("show", sweep, cwd=sweep)["trials"] == ranking
    assert cli_in_process("show", sweep).stdout.startswith(
        f"sweep-1: a sweep of {len(trials)} trials\n"
    )


def test_compare_imports_no_heavy_library(folder):
    command = [sys.executable, "-X", "importtime", "-m", "raytrainer", "compare", "a", "b"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=folder)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"torch", "ray", "mlflow", "pandas", "plotext"} == {"plotext"}


def test_checkpoint_is_found_by_its_step(folder):
    run = rt.open_run(folder / "runs/a")
    assert run.checkpoint(step=6).epoch == 2
    with pytest.raises(rt.CheckpointError, match=r"of step 7. It kept steps \[6, 9\]"):
        run.checkpoint(step=7)


def test_setting_is_hidden_only_if_a_param_repeats_it(trainer, tmp_path):
    for number in (1, 2):
        learner = helpers.learner(
            optimizer=lambda m, n=number: torch.optim.SGD(m.parameters(), n / 10)
        )
        run_trainer = trainer(
            name=str(number), seed=number, params={"fold": number, "lr": number / 10}
        )
        run_trainer.fit(learner, helpers.loader())
    titles = cli_in_process("compare", "1", "2", cwd=tmp_path).stdout.splitlines()[1].split()
    assert titles[5:] == ["fold", "lr", "seed"]


def test_fallback_metric_is_announced(folder):
    done = cli_in_process("compare", "a", "unvalidated", "--json", cwd=folder)
    assert done.stderr == "Not all runs have valid/loss, so they are ranked by train/loss\n"


def test_sweep_whose_trials_cannot_be_ranked_is_still_shown(folder, tmp_path):
    shutil.copy(helpers.ROOT / "tests/runs/sweep-1/sweep.json", tmp_path)
    for name in ("a", "other"):
        shutil.copytree(folder / "runs" / name, tmp_path / name)
    assert [entry["name"] for entry in as_json("show", ".", cwd=tmp_path)["trials"]] == [
        "a",
        "other",
    ]
