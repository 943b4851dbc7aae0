"""What `fit` does when a run of the same name exists already."""

import helpers
from cases.existing_runs import assert_old_run_is_refused_or_moved

import raytrainer as rt


def test_finished_run_keeps_its_record_and_warns_that_nothing_was_trained(trainer, caplog):
    first = trainer(name="r", params={"fold": 1}).fit(helpers.learner(), helpers.loader())
    runner = trainer(name="r", params={"fold": 2}, if_exists="resume")
    again = runner.fit(helpers.learner(), helpers.loader(shuffle=True))
    assert (first.warnings, again.history) == ([], first.history)
    for text in (again.warnings[0], again.summary(), caplog.text):
        assert "Nothing was trained" in text
    assert rt.open_run(again.path).params == {"fold": 1}
    longer = trainer(name="r", params={"fold": 2}, epochs=2).fit(
        helpers.learner(), helpers.loader()
    )
    assert (longer.warnings, rt.open_run(longer.path).params) == ([], {"fold": 2})


def test_if_exists_refuses_or_moves_the_old_run_aside(trainer, tmp_path):
    assert_old_run_is_refused_or_moved(trainer, tmp_path / "runs")
