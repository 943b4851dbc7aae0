"""Each kind of setting that a sampler makes, in loader processes and through a resume.

The representative cases are in tests/unit/data/test_sampler_side_effects.py.
"""

import pytest
from cases.sampler_side_effects import (
    QUICK_RESUMES,
    RESUMES,
    assert_processes_receive_settings,
    assert_settings_survive_resume,
)


@pytest.mark.parametrize("kind", ["only once", "tensor"])
def test_loader_processes_receive_the_settings(trainer, kind):
    assert_processes_receive_settings(trainer, kind)


@pytest.mark.parametrize(
    ("kind", "stop", "fresh"), [case for case in RESUMES if case not in QUICK_RESUMES]
)
def test_settings_hold_through_a_resume(trainer, kind, stop, fresh):
    assert_settings_survive_resume(trainer, kind, stop, fresh)
