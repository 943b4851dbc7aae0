"""Tests that the logs and prints of worker processes reach the run's log file and the driver."""

import logging

import helpers


def test_log_file_has_every_rank_and_root_logger_is_unchanged(trainer, tmp_path, capsys):
    def log_and_print(context):
        logging.getLogger("mine").warning("warned by %d", context.rank)
        print("printed by all")

    root = logging.getLogger()
    before = root.level, list(root.handlers)
    trainer(name="r", workers=2, callbacks=[helpers.At(1, log_and_print)]).fit(
        helpers.learner(), helpers.loader()
    )
    log = (tmp_path / "runs/r/experiment.log").read_text()
    assert all(f"[rank {rank}] WARNING warned by {rank}" in log for rank in (0, 1))
    assert "[driver] INFO Run ended as completed" in log
    assert capsys.readouterr().out == "printed by all\n"
    assert (root.level, root.handlers) == before
