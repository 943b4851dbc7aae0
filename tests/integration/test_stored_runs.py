"""Tests that the runs, sweeps and predictions that releases stored in tests/runs still resume.

The oracles are an uninterrupted run, a plain loop, and the final weights that the release stored.
"""

import json
import shutil
import sys

import golden_runs
import helpers
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file

import raytrainer as rt
from raytrainer.storage.layout import FORMAT

RUNS = helpers.ROOT / "tests/runs"
STORED_RUNS = sorted(RUNS.glob("format-*"))


def test_every_format_has_a_stored_run():
    assert [path.name for path in STORED_RUNS] == [f"format-{n + 1}" for n in range(FORMAT)]


@pytest.mark.parametrize("folder", STORED_RUNS, ids=lambda path: path.name)
def test_stored_run_opens_and_resumes(trainer, tmp_path, folder):
    run = rt.open_run(shutil.copytree(folder, tmp_path / "runs/r"))
    assert (run.status, len(run.steps()), len(run.history)) == ("interrupted", 4, 1)
    assert [checkpoint.step for checkpoint in run.checkpoints] == [3, 4]
    assert "valid/mae" in run.summary()
    resumed, uninterrupted = (
        golden_runs.fit_plain(trainer, name="r"),
        golden_runs.fit_plain(trainer),
    )
    helpers.assert_close(resumed.model, uninterrupted.model)
    assert resumed.history == [pytest.approx(row) for row in uninterrupted.history]


@pytest.mark.parametrize("name", ["zero1-1", "fsdp-2"])
def test_stored_sharded_run_resumes_to_the_weights_of_its_release(trainer, tmp_path, name):
    shutil.copytree(RUNS / name / "run", tmp_path / "runs/r")
    events = helpers.Events()
    resumed = golden_runs.fit_split(
        trainer, name="r", strategy=name.partition("-")[0], progress=events
    )
    assert events.of(rt.RunStarted)[0].step == 7
    helpers.assert_close(resumed.model, load_file(RUNS / name / "end.safetensors"))
    history = json.loads((RUNS / name / "end.json").read_text())
    assert resumed.history == [pytest.approx(row) for row in history]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Tune's pickles hold 3.11's bytecode")
@pytest.mark.parametrize("name", ["sweep-1", "sweep-2"])
def test_stored_sweep_resumes(cluster, tmp_path, name):
    shutil.copytree(RUNS / name, tmp_path / "sweep")
    before = sorted(rt.open_run(path).status for path in tmp_path.glob("sweep/trial-*/"))
    assert before == ["completed", "interrupted"]
    notes = helpers.Notes(tmp_path / "notes")

    class NoteSteps(rt.Callback):
        def on_step_end(self, context):
            notes.add(context.step)

    grid = golden_runs.sweep(tmp_path, callbacks=[NoteSteps()])
    assert sorted(result.config["lr"] for result in grid) == sorted(golden_runs.RATES)
    assert sorted(step for (step,) in notes.rows()) == sorted([*range(6, 10), *range(1, 10)])
    for result in grid:
        optimizer = golden_runs.at_rate(result.config["lr"])
        expected = helpers.plain_loop(helpers.loader(), optimizer=optimizer, epochs=3)
        helpers.assert_close(rt.load_weights(helpers.linear(), result.path), expected)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_stored_partial_predictions_are_completed(trainer, tmp_path, kind):
    folder = shutil.copytree(RUNS / "predictions-2" / kind, tmp_path / "out")
    before = {path: path.read_bytes() for path in folder.glob("part-*")}
    for _ in range(2):
        table = pq.read_table(golden_runs.predict(trainer, folder, kind)).sort_by("index")
    expected = [[row.sum().item() + 1] * 2 for row in golden_runs.Numbers()]
    assert table.to_pydict() == {"index": list(range(24)), "preds": expected}
    assert [path.read_bytes() == data for path, data in before.items()] == [True] * 3
