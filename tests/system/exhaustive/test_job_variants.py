"""Tests every variant of a job against a run that has stopped, has finished or is extended."""

import pytest
from job_variants import VARIANTS, assert_only_the_same_job_resumes


@pytest.mark.parametrize("end", ["stopped", "finished", "extended"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_only_the_same_job_resumes(trainer, tmp_path, variant, end):
    assert_only_the_same_job_resumes(trainer, tmp_path, variant, end)
