"""Tests the displays of real processes: on a pseudo-terminal, through a pipe, and in Jupyter.

The terminal emulator pyte turns the output into the screen that a user would see.
"""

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
    """Runs a Python program on a pseudo-terminal, and emulates its screen."""

    def __init__(self, arguments, cwd, **environment):
        self.screen, self.raw = pyte.Screen(80, 24), b""
        self._stream = pyte.ByteStream(self.screen)
        self._master, self._slave = pty.openpty()
        self._open = [self._slave, self._master]
        self.modes = termios.tcgetattr(self._slave)
        self.resize(80, 24)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", sys.executable, *arguments],
            cwd=cwd,
            env={**os.environ, "TERM": "xterm-256color", "LANG": "C.UTF-8", **environment},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
        )

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self._slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def text(self):
        """Read the pending output, and return the screen's text."""
        while select.select([self._master], [], [], 0)[0]:
            self.raw += (data := os.read(self._master, 1 << 16))
            self._stream.feed(data)
        return "\n".join(self.screen.display)

    def wait_for(self, *texts, keys=""):
        """Type `keys`, and wait until the screen shows all `texts`."""
        os.write(self._master, keys.encode())
        helpers.wait_until(lambda: all(text in self.text() for text in texts))

    def highlighted(self):
        """Return the words that are shown in reverse video."""
        self.text()
        cells = (cell for row in self.screen.buffer.values() for _, cell in sorted(row.items()))
        return "".join(cell.data for cell in cells if cell.reverse).split()

    def wait_for_exit(self, keys=""):
        """Type `keys`, assert that the terminal is restored, and return the exit code."""
        os.write(self._master, keys.encode())
        helpers.wait_until(lambda: self.text() and self.process.poll() is not None)
        self.text()
        assert self.raw.count(b"\x1b[?1049h") == self.raw.count(b"\x1b[?1049l")
        assert not self.screen.cursor.hidden
        assert termios.tcgetattr(self._slave) == self.modes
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
def test_closing_the_terminal_saves_and_stops_the_run(terminal, tmp_path, progress):
    screen = terminal("endless.py", progress)
    screen.wait_for("mae")
    screen.hang_up()
    assert screen.process.wait() == 129
    run = rt.open_run(tmp_path / "runs/[red]r")
    assert (run.status, run.reason) == ("interrupted", "SIGHUP")
    assert run.checkpoint().step == len(run.steps())


@pytest.mark.parametrize("output", ["a closed pipe", "ascii"])
def test_fit_returns_despite_a_closed_pipe_or_ascii_output(tmp_path, output):
    script = """
        import pathlib, helpers, raytrainer as rt
        trainer = rt.Trainer(name="größe", workers=0, loggers=[])
        result = trainer.fit(helpers.learner(), helpers.loader())
        pathlib.Path(result.status).touch()
    """
    environment = {**os.environ, "PYTHONIOENCODING": "ascii" if output == "ascii" else "utf-8"}
    with helpers.python(script, cwd=tmp_path, env=environment) as process:
        if output == "ascii":
            assert r"gr\xf6\xdfe: completed" in process.stdout.read()
        else:
            process.stdout.close()
    assert (process.returncode, (tmp_path / "completed").exists()) == (0, True)


def test_panel_stays_below_prints_and_honours_no_color(terminal):
    panel = terminal("endless.py", "auto", NO_COLOR="1")
    panel.wait_for("[red]r  ● running", "steps/s", "ETA", "saved at step", "mae", "┤")
    above, _, below = panel.text().partition("● running")
    assert (above.count("hello from the step"), "hello" in below) == (1, False)
    cells = [cell for row in panel.screen.buffer.values() for cell in row.values()]
    assert {cell.fg for cell in cells} == {"default"}
    assert panel.wait_for_exit(keys="\x03") == -signal.SIGINT
    assert b"interrupted (Ctrl-C)" in panel.raw


def test_dashboard_keys_select_plots_and_stop_the_run(terminal, tmp_path):
    dashboard = terminal("endless.py", "dashboard")
    dashboard.wait_for(
        "● running", "mae", "Saved a checkpoint", "computing", "[bold]some\\x1b[2J text"
    )
    for key, wanted in [
        (RIGHT, "mae whole run"),
        (DOWN, "mae recent steps"),
        (DOWN, "mae per epoch"),
        (LEFT + UP, "loss recent steps"),
    ]:
        dashboard.wait_for(keys=key)
        helpers.wait_until(lambda wanted=wanted: dashboard.highlighted() == wanted.split())
    dashboard.resize(140, 40)
    helpers.wait_until(lambda: "q quit" in dashboard.text().splitlines()[39])
    dashboard.wait_for("save and stop", "kill", "cancel", keys="q")
    dashboard.wait_for("q quit", keys="c")
    assert dashboard.wait_for_exit(keys="qs") == 0
    run = rt.open_run(tmp_path / "runs/[red]r")
    assert (run.reason, run.checkpoints[-1].step) == (
        "stopped from the dashboard",
        len(run.steps()),
    )


def test_watcher_detaches_and_dashboard_kills_the_run(terminal, tmp_path):
    dashboard = terminal("endless.py", "dashboard")
    dashboard.wait_for("Saved a checkpoint")
    watcher = terminal("-m", "raytrainer", "watch", "runs/[red]r")
    watcher.wait_for("● running", "mae", "┤")
    watcher.wait_for("detach", keys="q")
    assert watcher.wait_for_exit(keys="d") == 0
    run = rt.open_run(tmp_path / "runs/[red]r")
    assert run.status == "running"
    assert dashboard.wait_for_exit(keys="qk") == -signal.SIGINT
    assert run.reason == "killed without saving"


CELL = """
import os, signal, helpers, raytrainer as rt

button = helpers.At(7, lambda context: os.kill(os.getpid(), signal.SIGINT))
trainer = rt.Trainer(name="<b>r", workers=0, epochs=99, loggers=[], callbacks=[button])
trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())
"""


def test_notebook_has_one_output_and_an_interrupt_saves(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    NotebookClient(notebook, allow_errors=True).execute(cwd=tmp_path)
    outputs = notebook.cells[0].outputs
    (html,) = (
        output.data["text/html"] for output in outputs if output.output_type == "display_data"
    )
    assert all(part in html for part in ("&lt;b&gt;r", "interrupted: Ctrl-C", "<polyline"))
    assert outputs[-1].ename == "KeyboardInterrupt"
    run = rt.open_run(tmp_path / "runs/<b>r")
    assert run.checkpoints[-1].step == len(run.steps()) >= 7
