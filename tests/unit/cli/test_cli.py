"""Tests the commands `show`, `watch`, `ls` and `stop`, and what the command line imports."""

import json
import math
import subprocess
import sys

import helpers
import pytest
from helpers import cli_in_process


@pytest.fixture
def stored(trainer):
    """Return a finished run whose name looks like markup, with an escape code in a metric."""
    learner = helpers.learner(valid_step=helpers.scripted([0.5, math.nan]))
    run_trainer = trainer(name="[red]r", epochs=2, metrics={"\x1b[31m": lambda output: 1.0})
    return run_trainer.fit(learner, helpers.loader(), helpers.loader(2))


def test_show_json_is_valid_despite_nan(stored):
    shown = json.loads(
        cli_in_process("show", stored.path, "--json").stdout, parse_constant=pytest.fail
    )
    assert (shown["status"], shown["steps"]) == ("completed", 6)
    assert [row["valid/loss"] for row in shown["history"]] == [0.5, None]


@pytest.mark.parametrize("command", ["show", "watch"])
def test_names_are_never_markup_or_escape_codes(stored, tmp_path, command):
    shown = cli_in_process(command, "[red]r", cwd=tmp_path).stdout
    assert shown.startswith("[red]r: completed (epochs=2) after 6 steps")
    assert ("\x1b" in shown, r"valid/\x1b[31m" in shown) == (False, True)


def test_ls_shows_a_crashed_run_and_survives_a_damaged_one(stored, tmp_path):
    metadata = tmp_path / "runs/[red]r/run.json"
    metadata.write_text(metadata.read_text().replace('"completed"', '"running"'))
    (tmp_path / "runs/torn").mkdir()
    (tmp_path / "runs/torn/run.json").write_text("{")
    rows = [line.split()[:3] for line in cli_in_process("ls", cwd=tmp_path).stdout.splitlines()[1:]]
    assert rows == [["torn", "unreadable", "-"], ["[red]r", "crashed", "6"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "nowhere"], "is not a run"),
        (["ls", "nowhere"], "does not exist"),
        (["stop", "[red]r"], "is not running"),
        (["show"], "Missing argument"),
        (["dance"], "No such command"),
    ],
)
def test_usage_error_is_one_line_on_stderr(request, tmp_path, arguments, message):
    if "[red]r" in arguments:
        request.getfixturevalue("stored")
    done = cli_in_process(*arguments, cwd=tmp_path)
    assert (done.returncode > 0, done.stdout, done.stderr.count("\n")) == (True, "", 1)
    assert message in done.stderr


def test_error_sets_the_exit_code_of_the_process(tmp_path):
    done = helpers.cli("show", "nowhere", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


def test_show_imports_no_heavy_library(stored):
    command = [sys.executable, "-X", "importtime", "-m", "raytrainer", "show", stored.path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert imported & {"torch", "ray", "mlflow", "pandas", "typer"} == {"typer"}
