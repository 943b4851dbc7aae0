"""The check that a failed run holds its traceback."""

import helpers

from raytrainer.cli.commands import show


def assert_stored(run, capsys):
    """Assert that `show` and the log have the traceback once, and no file has the password."""
    show(str(run))
    for text in (capsys.readouterr().out, (run / "experiment.log").read_text()):
        assert text.count("Traceback (most recent call last)") == 1
        assert ("in step\n" in text, "in lookup\n" in text) == (True, True)
        assert "KeyError: 'https://host/row'" in text
    assert b"hunter2" not in helpers.stored_bytes(run)
