"""Generators in each kind of the user's objects, on two ranks and through a resume.

The representative cases are in tests/unit/data/test_custom_generators.py.
"""

import pytest
from cases.custom_generators import (
    LEARNERS,
    QUICK_LEARNERS,
    QUICK_RESUMES,
    RESUMES,
    SLOW_LOADERS,
    assert_drawing_step_resumes,
    assert_draws_are_distinct,
    assert_resume_draws_the_same,
)


@pytest.mark.parametrize("kind", SLOW_LOADERS)
def test_every_sample_gets_its_own_draw_on_two_ranks(kind):
    assert_draws_are_distinct(kind)


@pytest.mark.parametrize(("kind", "stop"), [case for case in RESUMES if case not in QUICK_RESUMES])
def test_resume_draws_what_the_unbroken_run_does(trainer, kind, stop):
    assert_resume_draws_the_same(trainer, kind, stop)


@pytest.mark.parametrize("kind", [case for case in LEARNERS if case not in QUICK_LEARNERS])
def test_step_with_its_own_generator_resumes(trainer, kind):
    assert_drawing_step_resumes(trainer, kind)
