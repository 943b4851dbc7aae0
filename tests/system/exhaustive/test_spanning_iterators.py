"""Each kind of iterator that spans epochs, resumed within an epoch and between two.

The representative cases are in tests/unit/data/test_changed_data.py.
"""

import pytest
from cases.spanning_iterators import (
    QUICK_RESUMES,
    RESUMES,
    assert_spanning_iterator_resumes,
)


@pytest.mark.parametrize(("kind", "stop"), [case for case in RESUMES if case not in QUICK_RESUMES])
def test_iterator_that_spans_epochs_resumes(trainer, tmp_path, request, kind, stop):
    assert_spanning_iterator_resumes(trainer, tmp_path, request, kind, stop)
