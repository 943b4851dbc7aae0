"""Defines the parts of the command, and runs each in processes of its own."""

import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import journal
import process_tree

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TARGET = 1.02  # The most that a step may take, in steps of the tuned loop.


def environment(inherited):
    """Return the variables with which all parts use the checkout, one GPU and only loopback."""
    paths = [ROOT, HERE, inherited.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CUDA_VISIBLE_DEVICES": inherited.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "=lo",
        "NCCL_NET": "Socket",
        "NCCL_DEBUG": "INFO",
    }


@dataclass
class Outcome:
    """Holds what a part has shown so far."""

    name: str
    status: str = journal.NOT_RUN
    seconds: float = 0.0
    problem: str = ""  # Why the part has failed, if no test's outcome shows it.
    text: str = ""  # Markdown for the report.
    log: str = ""
    tests: dict = field(default_factory=dict)
    nccl_log: str = ""

    @property
    def nccl_transports(self):
        """The transports that NCCL's own log gives for its channels, such as NET/Socket."""
        return sorted(set(re.findall(r"Channel .* via (\w+(?:/[A-Za-z]\w*)?)", self.nccl_log)))


@dataclass
class Part:
    """One part of the command. `share` is its part of the time limit, relative to the others."""

    name: str
    share: float

    def run(self, outcome, folder, deadline):
        """Fill in `outcome`, also if interrupted. Stop at `deadline`, on the monotonic clock."""
        began, log = time.monotonic(), folder / "log"
        log.touch()
        outcome.problem = "It was interrupted."
        try:
            outcome.problem = self._execute(outcome, folder, deadline)
        finally:
            outcome.seconds = time.monotonic() - began
            outcome.log = log.read_text(errors="replace")
            nccl_logs = sorted(folder.glob("nccl-*"))
            outcome.nccl_log = "".join(path.read_text(errors="replace") for path in nccl_logs)
            outcome.tests = journal.read(folder / "journal")
            statuses = {test["status"] for test in outcome.tests.values()}
            has_failed = outcome.problem or statuses - {"passed", "skipped"}
            outcome.status = "failed" if has_failed else "passed"

    def _execute(self, outcome, folder, deadline):
        """Run the part's processes, and return its problem, or "" if there is none."""
        raise NotImplementedError

    def _python(self, arguments, folder, is_overdue):
        variables = os.environ | {"NCCL_DEBUG_FILE": str(folder / "nccl-%p")}
        command = [sys.executable, *arguments]
        return process_tree.run(command, folder / "log", is_overdue, cwd=ROOT, env=variables)


def _problem(code):
    if code is None:
        return "It was stopped at its time limit."
    return f"Its process ended with status {code}." if code else ""


class Script(Part):
    """Runs a script, whose Markdown list and table go into the report."""

    def _arguments(self):
        raise NotImplementedError

    def _execute(self, outcome, folder, deadline):
        try:
            code = self._python(self._arguments(), folder, lambda: time.monotonic() > deadline)
        finally:
            lines = (folder / "log").read_text(errors="replace").splitlines()
            blocks = ([line for line in lines if line.startswith(mark)] for mark in ("- ", "|"))
            outcome.text = "\n\n".join(map("\n".join, blocks)).strip()
        return _problem(code)


class Machine(Script):
    """Describes the machine. The other parts run only if this one finds a GPU."""

    def _arguments(self):
        return [HERE / "machine.py"]


class Benchmark(Script):
    """Times GPT-2 against the target. On the simulator it only runs a tiny model."""

    def _arguments(self):
        timed = ["--repeats=4", f"--target={TARGET}"]
        size = ["--tiny", "--repeats=1"] if "FAKECUDA" in os.environ else timed
        return ["benchmarks/gpu.py", "--only=gpt2", *size]


@dataclass
class Tests(Part):
    """Runs the tests of one file that match `keywords`, as pytest's `-k` does.

    A test fails if it crashes pytest, or takes half of the part's time while others are waiting. A
    new pytest then goes on with the next one.
    """

    file: Path
    keywords: str = ""

    def _execute(self, outcome, folder, deadline):
        path, test_seconds = folder / "journal", (deadline - time.monotonic()) / 2
        arguments = ["-m", "pytest", self.file, "-k", self.keywords, "-q", "--tb=short"]
        arguments += ["-p", "no:cacheprovider", "-p", "journal", f"--journal={path}"]
        arguments += ["--capture=sys"]  # What other processes print goes straight to the log.

        def is_overdue():
            is_stuck = path.exists() and time.time() - path.stat().st_mtime > test_seconds
            return (is_stuck and having(journal.NOT_RUN)) or time.monotonic() > deadline

        def having(status):
            return [test for test, got in journal.read(path).items() if got["status"] == status]

        while True:
            code = self._python(arguments, folder, is_overdue)
            if not (unfinished := having(journal.RUNNING)):
                return "" if code == 1 and having("failed") else _problem(code)
            journal.write(path, unfinished[0], status="failed", text=_problem(code))
            if not having(journal.NOT_RUN):
                return ""
            if time.monotonic() > deadline:
                return _problem(None)


PARTS = [
    Machine("machine", 45),
    Tests("single-gpu", 95, HERE / "test_single_gpu.py"),
    Tests(
        "costs",
        30,
        ROOT / "tests/system/gpu/test_gpu_costs.py",
        "in_process or accumulation_keeps or fit_leaves_nothing",
    ),
    Tests("two-ranks", 70, HERE / "test_ranks.py", "two_ranks"),
    Tests("four-ranks", 90, HERE / "test_ranks.py", "four_ranks"),
    Tests("model-parallel", 190, HERE / "test_model_parallel.py"),
    Tests("torchrun", 70, HERE / "test_torchrun_restart.py"),
    Benchmark("benchmark", 160),
]
