"""What a person sees: through a pipe, in a real terminal, and in a notebook."""

import contextlib
import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import textwrap

import helpers
import nbformat
import pyte
import pytest
from nbclient import NotebookClient

import raytrainer as rt
from raytrainer.tracking.events import StepRecord, StepsDone, WorkerReport
from raytrainer.tracking.log_capture import filtering_stderr
from raytrainer.tracking.run_status import RunStatus
from raytrainer.ui import formatting

UP, DOWN, RIGHT, LEFT = (f"\x1b[{letter}" for letter in "ABCD")
ENDLESS = """
    import sys, time, helpers, raytrainer as rt

    def step(model, batch):
        time.sleep(0.005)
        if rt.context().step == 2:
            print("hello from the step")
            rt.context().log("sample", "[bold]some\\x1b[2J text")
        return helpers.mse(model, batch)

    metrics = {"mae": lambda output: (output.preds - output.targets).abs().mean()}
    trainer = rt.Trainer(name="[red]r", workers=0, epochs=10**6, loggers=[], metrics=metrics)
    trainer.progress = sys.argv[1]
    trainer.fit(helpers.learner(step=step), helpers.loader(80), helpers.loader())
"""


class Terminal:
    """A program on a pseudo-terminal, and what an emulator makes of its output."""

    def __init__(self, arguments, cwd, **environment):
        self.screen, self.raw = pyte.Screen(80, 24), b""
        self._stream = pyte.ByteStream(self.screen)
        self._ours, self._theirs = pty.openpty()
        self._open = [self._theirs, self._ours]
        self.modes = termios.tcgetattr(self._theirs)
        self.resize(80, 24)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", sys.executable, *arguments],
            cwd=cwd,
            env={**os.environ, "TERM": "xterm-256color", "LANG": "C.UTF-8", **environment},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs),
        )

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self._theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def text(self):
        while select.select([self._ours], [], [], 0)[0]:
            self.raw += (data := os.read(self._ours, 1 << 16))
            self._stream.feed(data)
        return "\n".join(self.screen.display)

    def shows(self, *texts, after=""):
        os.write(self._ours, after.encode())
        helpers.wait_until(lambda: all(text in self.text() for text in texts))

    def highlighted(self):
        self.text()
        cells = (cell for row in self.screen.buffer.values() for _, cell in sorted(row.items()))
        return "".join(cell.data for cell in cells if cell.reverse).split()

    def ends(self, after=""):
        """Returns the exit code, once the terminal is as it was found."""
        os.write(self._ours, after.encode())
        helpers.wait_until(lambda: self.text() and self.process.poll() is not None)
        self.text()
        assert self.raw.count(b"\x1b[?1049h") == self.raw.count(b"\x1b[?1049l")
        assert not self.screen.cursor.hidden
        assert termios.tcgetattr(self._theirs) == self.modes
        return self.process.returncode

    def hang_up(self):
        while self._open:
            os.close(self._open.pop())

    def close(self):
        self.process.kill()
        self.process.wait()
        self.hang_up()


@pytest.fixture
def terminal(tmp_path):
    (tmp_path / "endless.py").write_text(textwrap.dedent(ENDLESS))
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **environment: stack.enter_context(
            contextlib.closing(Terminal(arguments, tmp_path, **environment))
        )


@pytest.mark.parametrize("progress", ["auto", "dashboard"])
def test_a_run_whose_terminal_is_closed_saves_and_stops(terminal, tmp_path, progress):
    shown = terminal("endless.py", progress)
    shown.shows("mae")
    shown.hang_up()
    assert shown.process.wait() == 129
    run = rt.open_run(tmp_path / "runs/[red]r")
    assert (run.status, run.reason) == ("interrupted", "SIGHUP")
    assert run.checkpoint().step == len(run.steps())


@pytest.mark.parametrize("output", ["a closed pipe", "ascii"])
def test_a_run_returns_its_result_whatever_becomes_of_its_output(tmp_path, output):
    script = """
        import pathlib, helpers, raytrainer as rt
        result = rt.Trainer(name="größe", workers=0, loggers=[]).fit(helpers.learner(), helpers.loader())
        pathlib.Path(result.status).touch()
    """
    environment = {**os.environ, "PYTHONIOENCODING": "ascii" if output == "ascii" else "utf-8"}
    with helpers.python(script, cwd=tmp_path, env=environment) as process:
        if output == "ascii":
            assert r"gr\xf6\xdfe: completed" in process.stdout.read()
        else:
            process.stdout.close()
    assert (process.returncode, (tmp_path / "completed").exists()) == (0, True)


def test_the_dashboard_has_phases_sets_tokens_and_a_matrix_as_one_item(terminal):
    script = """if True:
        import time, helpers, torch, raytrainer as rt
        def step(model, batch):
            time.sleep(0.005)
            return rt.Output(helpers.mse(model, batch).loss, weight=1000)
        learner = rt.Learner(model=helpers.linear, phases=[rt.Phase(n, step, helpers.sgd) for n in "ab"])
        metrics = {"valid/grid": lambda output: torch.arange(700, 709).view(3, 3)}
        own = rt.Trainer(workers=0, epochs=10**6, loggers=[], metrics=metrics, progress="dashboard")
        own.fit(learner, helpers.loader(80), {"x": helpers.loader()})
    """
    shown = terminal("-c", script)
    shown.shows("tokens/s", "a/loss", "b/loss", "x/loss", "[3x3]")
    assert "grid/0" not in shown.text()
    shown.shows("700 701 702", "706 707 708", after=RIGHT * 3)


def test_a_pipe_gets_a_few_plain_lines(trainer, capsys):
    own = trainer(name="r", workers=2, epochs=30, progress="auto")
    own.fit(helpers.learner(), helpers.loader(), helpers.loader())
    output = capsys.readouterr().out
    assert "Run r: Linear on 2 workers (cpu, shared memory), batch size 8, 4 per worker" in output
    assert "r: completed (epochs=30) after 90 steps" in output
    assert ("\x1b" in output, "\r" in output, "valid/loss" in output) == (False, False, True)


def test_the_panel_stays_below_the_prints_and_honours_no_color(terminal):
    panel = terminal("endless.py", "auto", NO_COLOR="1")
    panel.shows("[red]r  ● running", "steps/s", "ETA", "saved at step", "mae", "┤")
    above, _, below = panel.text().partition("● running")
    assert (above.count("hello from the step"), "hello" in below) == (1, False)
    cells = [cell for row in panel.screen.buffer.values() for cell in row.values()]
    assert {cell.fg for cell in cells} == {"default"}
    assert panel.ends(after="\x03") == -signal.SIGINT
    assert b"interrupted (Ctrl-C)" in panel.raw


def test_the_dashboards_keys(terminal, tmp_path):
    board = terminal("endless.py", "dashboard")
    board.shows("● running", "mae", "Saved a checkpoint", "computing", "[bold]some\\x1b[2J text")
    for key, wanted in [
        (RIGHT, "mae whole run"),
        (DOWN, "mae recent steps"),
        (DOWN, "mae per epoch"),
        (LEFT + UP, "loss recent steps"),
    ]:
        board.shows(after=key)
        helpers.wait_until(lambda wanted=wanted: board.highlighted() == wanted.split())
    board.resize(140, 40)
    helpers.wait_until(lambda: "q quit" in board.text().splitlines()[39])
    board.shows("save and stop", "kill", "cancel", after="q")
    board.shows("q quit", after="c")
    assert board.ends(after="qs") == 0
    run = rt.open_run(tmp_path / "runs/[red]r")
    assert (run.reason, run.checkpoints[-1].step) == (
        "stopped from the dashboard",
        len(run.steps()),
    )


def test_a_watcher_can_detach_and_the_dashboard_can_kill(terminal, tmp_path):
    board = terminal("endless.py", "dashboard")
    board.shows("Saved a checkpoint")
    watcher = terminal("-m", "raytrainer", "watch", "runs/[red]r")
    watcher.shows("● running", "mae", "┤")
    watcher.shows("detach", after="q")
    assert watcher.ends(after="d") == 0
    run = rt.open_run(tmp_path / "runs/[red]r")
    assert run.status == "running"
    assert board.ends(after="qk") == -signal.SIGINT
    assert run.reason == "killed without saving"


def test_the_straggler_and_starvation_are_named():
    live = RunStatus()
    for rank, (loading, computing, waiting) in enumerate([(1, 2, 7), (7, 3, 0), (1, 2, 7)]):
        seconds = {"loading": loading, "computing": computing, "waiting": waiting}
        live.apply(WorkerReport(rank=rank, host="h", device="cpu", seconds=seconds, readings={}))
    assert live.describe_bottlenecks() == [
        "Worker 1 is the straggler: the others wait 70% of the time.",
        "Starved of data: loading takes 70% of the time. Try more num_workers.",
    ]


CELL = """
import os, signal, helpers, raytrainer as rt

button = helpers.At(7, lambda context: os.kill(os.getpid(), signal.SIGINT))
trainer = rt.Trainer(name="<b>r", workers=0, epochs=99, loggers=[], callbacks=[button])
trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())
"""


def test_a_notebook_has_one_output_and_its_interrupt_saves(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    NotebookClient(notebook, allow_errors=True).execute(cwd=tmp_path)
    outputs = notebook.cells[0].outputs
    (html,) = (each.data["text/html"] for each in outputs if each.output_type == "display_data")
    assert all(part in html for part in ("&lt;b&gt;r", "interrupted: Ctrl-C", "<polyline"))
    assert outputs[-1].ename == "KeyboardInterrupt"
    run = rt.open_run(tmp_path / "runs/<b>r")
    assert run.checkpoints[-1].step == len(run.steps()) >= 7


def test_only_the_known_native_noise_is_hidden(capfd):
    with filtering_stderr(b"noise"):
        os.write(2, b"first\nsome noise\n")
    os.write(2, b"last\n")
    assert capfd.readouterr().err == "first\nlast\n"


def test_an_epochs_short_last_batch_does_not_set_the_token_rate():
    live, weights = RunStatus(), [900, 900, 900, 900, 20]
    steps = (StepRecord(n, 1, n, 0.5, 0.1, 1, 2, 2, False, w) for n, w in enumerate(weights, 1))
    live.apply(StepsDone(steps=tuple(steps)))
    assert formatting.speed_texts(live)[:2] == ["1.0 steps/s", "724 tokens/s"]
