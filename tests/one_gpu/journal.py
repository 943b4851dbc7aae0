"""A pytest plugin that appends each test's outcome to a file, which so survives a hang or a crash.

A later pytest with the same journal leaves out the tests that have started.
"""

import json
from pathlib import Path

import pytest

NOT_RUN, RUNNING = "not run", "running"


def read(path):
    """Return the latest record of each collected test, by its id."""
    tests = {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else []:
        record = json.loads(line)
        tests.setdefault(record.pop("id"), {"status": NOT_RUN}).update(record)
    return tests


def write(path, test, **fields):
    """Update some fields of a test's record."""
    with path.open("a") as file:
        print(json.dumps({"id": test, **fields}), file=file)


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path)
    parser.addini("timeout", "Unused, since whoever reads the journal keeps the time.")


def pytest_configure(config):
    config.pluginmanager.register(Journal(config.getoption("journal")))


class Journal:
    """Records that a test is collected, that it has started, and how it has ended."""

    def __init__(self, path):
        self._path, self._reports = path, []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        started = {test for test, got in read(self._path).items() if got["status"] != NOT_RUN}
        items[:] = [item for item in items if item.nodeid not in started]
        for item in items:
            write(self._path, item.nodeid)

    def pytest_runtest_logstart(self, nodeid):
        self._reports = []
        write(self._path, nodeid, status=RUNNING)

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        reports = self._reports
        statuses = {report.outcome for report in reports}
        texts = [r.longrepr[2] if r.skipped else r.longreprtext for r in reports if r.longrepr]
        write(
            self._path,
            nodeid,
            status=next(status for status in ("failed", "skipped", "passed") if status in statuses),
            seconds=sum(report.duration for report in reports),
            text="\n".join(texts),
            output=reports[-1].capstdout + reports[-1].capstderr,
            **dict(reports[-1].user_properties),
        )
