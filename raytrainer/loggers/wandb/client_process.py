"""The program that runs W&B's client for a `WandBClient`, and answers its calls as JSON lines."""

from __future__ import annotations

import base64
import contextlib
import html
import json
import os
import re
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import wandb

# W&B gets the run's record, and nothing that its client would collect by itself.
_SETTINGS: dict[str, Any] = {
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "host": "",
    "program": "raytrainer",
    "symlink": False,
    "stop_fn": lambda: None,  # W&B's stop button would interrupt this process.
}
_CLEANUP = """
import contextlib, psutil, shutil, sys
for process in psutil.Process().children(recursive=True):
    with contextlib.suppress(psutil.Error):
        process.kill()
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""
_CONNECT_SECONDS = 20.0
_FATAL_ERROR = re.compile(rb'filestream: fatal error: ([^"]*)')


class WandBSession:
    """Logs to one W&B run, from `start` to `finish`."""

    def start(self, **options: Any) -> int:
        """Create or resume the run with `wandb.init`, and return how many rows W&B has of it."""
        timeout = float(os.environ.get("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS))
        self._run = wandb.init(
            settings=wandb.Settings(**_SETTINGS, init_timeout=timeout), **options
        )
        self._log_file, self._log_offset = self._run.settings.log_internal, 0
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        return self._run.step

    def check(self) -> None:
        """Raise `ConnectionError` if the client has given up uploading, which only its log says."""
        with contextlib.suppress(FileNotFoundError), open(self._log_file, "rb") as log:
            log.seek(self._log_offset)
            for line in log:
                if failure := _FATAL_ERROR.search(line):
                    raise ConnectionError(failure[1].decode(errors="replace"))
                self._log_offset += len(line) if line.endswith(b"\n") else 0

    def describe(self, config: dict[str, Any], summary: dict[str, Any]) -> None:
        """Update the run's config and summary."""
        self._run.config.update(config, allow_val_change=True)
        self._run.summary.update(summary)

    def log(self, index: int, values: dict[str, Any], media: dict[str, list[str]]) -> None:
        """Log the row number `index`. `media` maps names to a kind and its data in Base64."""
        shown = {
            name: _to_media(kind, base64.b64decode(data)) for name, (kind, data) in media.items()
        }
        self._run.log(values | shown, step=index, commit=True)

    def finish(self, exit_code: int) -> None:
        """Wait until all is uploaded, end the run, and end W&B's own processes."""
        self._run.finish(exit_code)
        wandb.teardown()
        self.check()


def _to_media(kind: str, data: bytes) -> Any:
    """Convert a stored image, text or histogram into W&B's object for it."""
    if kind == "image":
        (file := Path("image.png")).write_bytes(data)
        return wandb.Image(str(file))
    if kind == "text":
        page = f'<meta charset="utf-8"><pre>{html.escape(data.decode(errors="replace"))}</pre>'
        return wandb.Html(page, inject=False, data_is_not_path=True)
    histogram = json.loads(data)
    return wandb.Histogram(np_histogram=(histogram["counts"], histogram["edges"]))


def _exit_without(parent: int, folder: str) -> None:
    """Wait until the process `parent` has died, then remove `folder` and end all processes."""
    while os.getppid() == parent:
        time.sleep(0.2)
    # Replacing the program ends the other threads first, which could start or create more.
    os.execv(sys.executable, [sys.executable, "-P", "-c", _CLEANUP, folder])


def _serve(descriptor: int) -> None:
    """Answer the calls that arrive on a socket, until it is closed."""
    session, connection = WandBSession(), socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    connection.setblocking(True)
    for line in connection.makefile("rb"):
        method, arguments = json.loads(line)
        try:
            reply = {"result": getattr(session, method)(**arguments)}
        except Exception as error:
            rejected = isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
            reply = {"error": str(error) or type(error).__name__, "rejected": rejected}
        connection.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    threading.Thread(target=_exit_without, args=(int(sys.argv[2]), sys.argv[3])).start()
    _serve(int(sys.argv[1]))
