"""Tests every stateful data source and schedule with every way to stop and resume.

The oracles are the plain loop and the unbroken run.
"""

import helpers
import pytest
from custom_objects import SOURCES
from stateful_schedules import STATE_READING_SCHEDULES, WAYS_TO_RESUME, assert_schedule_resumes


@pytest.mark.parametrize("stop", [1, 3, 4, 7])
@pytest.mark.parametrize("fresh", [True, False], ids=["new objects", "same objects"])
@pytest.mark.parametrize("kind", SOURCES)
def test_stateful_data_resumes_like_the_plain_loop(trainer, kind, fresh, stop):
    data, plain = SOURCES[kind]()
    trainer(name="r", epochs=4, callbacks=[helpers.stop_at(stop)]).fit(helpers.learner(), data)
    data = SOURCES[kind]()[0] if fresh else data
    result = trainer(name="r", epochs=4).fit(helpers.learner(), data)
    assert result.warnings == []
    helpers.assert_close(result.model, helpers.plain_loop(plain, epochs=4))


@pytest.mark.parametrize("how", WAYS_TO_RESUME)
@pytest.mark.parametrize("name", STATE_READING_SCHEDULES)
def test_schedule_that_reads_more_than_its_count_resumes(trainer, name, how):
    assert_schedule_resumes(trainer, name, how)
