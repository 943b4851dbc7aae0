"""`if_exists` on an S3 server, where moving a run aside means copying it."""

from cases.existing_runs import assert_old_run_is_refused_or_moved


def test_if_exists_refuses_or_moves_the_old_run_aside(trainer, s3):
    assert_old_run_is_refused_or_moved(trainer, s3)
