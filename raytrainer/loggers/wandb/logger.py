"""Sends the params, metrics and media in a run's files to W&B, during the run or afterwards."""

from __future__ import annotations

import base64
import contextlib
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raytrainer.loggers.names import sanitize_key
from raytrainer.loggers.wandb.client import WandBClient
from raytrainer.loggers.wandb.destination import WandBDestination
from raytrainer.loggers.wandb.journal import Journal, JournalRow
from raytrainer.redaction import redact_all
from raytrainer.run import Run, read_run_metadata
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files
from raytrainer.tracking.dispatch import SyncingLogger

# W&B shows 0 as finished, 255 as killed, and any other code as failed.
_EXIT_CODES = {"completed": 0, "early_stopped": 0, "interrupted": 255, "crashed": 255}
_MEDIA_KEY_LENGTH = 50  # It becomes part of a file's name, and a letter may take four bytes.


class WandBLogger(SyncingLogger):
    """Keeps one W&B run up to date with a run's files.

    Online, it continues after the last row that the server has. Offline, each call of `fit` writes
    the whole run to a new folder, which replaces the earlier one.
    """

    name = "W&B"
    exit_seconds = 30.0

    def __init__(
        self, destination: WandBDestination, run: Files, warn: Callable[[str], None]
    ) -> None:
        self._destination, self._run, self._warn = destination, run, warn
        self._journal: Journal | None = None
        self._client: WandBClient | None = None
        self._client_lock, self._is_closed = threading.Lock(), False
        self._next_row = 0
        self._sent_description: object = None
        if destination.mode == "offline":
            self.exit_seconds = 120.0  # A folder has no outages.

    def catch_up(self, running: bool) -> None:
        if self._destination.mode == "disabled":
            return
        try:
            self._send_or_disconnect(running)
        except DamagedError as error:
            if layout.WANDB_JOURNAL not in str(error):
                raise
            self._warn(f"{error}. W&B is sent the whole run again, as a new run.")
            self._run.remove(layout.WANDB_JOURNAL)
            self._send_or_disconnect(running)

    def close(self) -> None:
        self._is_closed = True
        self._disconnect()

    def _send_or_disconnect(self, running: bool) -> None:
        """Call `_send`. After an error, the next attempt asks storage and W&B what they have."""
        try:
            self._send(running)
        except BaseException:
            self._journal = None
            self._disconnect()
            raise

    def _send(self, running: bool) -> None:
        """Send the run's description and its new rows. Unless it is `running`, end the W&B run."""
        # The status is read before the rows, so that an ended run never lacks any.
        status = "running" if running else Run(self._run).status
        config = _config_of(read_run_metadata(self._run))
        journal = self._journal = self._journal or Journal(self._run)
        journal.extend(self._destination.every_steps)
        client = self._client or self._connect(journal.run_id)
        client.call("check")
        if (description := repr((config, status))) != self._sent_description:
            client.call("describe", config=config, summary={"raytrainer/status": status})
            self._sent_description = description
        for index, row in journal.rows_from(self._next_row):
            client.call("log", index=index, **self._contents_of(row))
            self._next_row = index + 1
        if not running:
            client.call("finish", exit_code=_EXIT_CODES.get(status, 1))
            self._store_offline_folder(Path(client.folder))
            self._disconnect()

    def _connect(self, run_id: str) -> WandBClient:
        """Start W&B's client, open the W&B run, and learn which row it needs next."""
        destination, variables = self._destination, dict(self._destination.environment)
        is_offline = destination.mode == "offline"
        if is_offline and not self._is_closed:
            if self._run.is_local:
                variables.setdefault("WANDB_DIR", self._run.root)
            self._remove_offline_folders(run_id, variables.get("WANDB_DIR"))
        with self._client_lock:
            if self._is_closed:
                raise ConnectionError("the run has ended")
            client = self._client = WandBClient(run_id, variables)
        self._sent_description = None
        self._next_row = client.call(
            "start",
            id=run_id,
            resume=None if is_offline else "allow",
            name=variables.get("WANDB_NAME", self._run.name),
            project=destination.project,
            entity=destination.entity,
            tags=_as_plain_data(redact_all(destination.tags)) or None,
        )
        return client

    def _disconnect(self) -> None:
        """End W&B's client at once, if it is running."""
        with self._client_lock:
            client, self._client = self._client, None
            if client is not None:
                client.close()

    def _contents_of(self, row: JournalRow) -> dict[str, Any]:
        """Return the `values` and `media` to log for a row. A deleted media file is left out."""
        media = {}
        if item := row.get("media"):
            file = f"{layout.MEDIA}/{item['file'].rpartition('/')[2]}"
            with contextlib.suppress(FileNotFoundError):
                data = base64.b64encode(self._run.read(file)).decode()
                media[_media_key(item["name"])] = [item["kind"], data]
        values = {**row.get("values", {}), "step": row["step"], "_timestamp": row["time"]}
        return {"values": _as_plain_data(values), "media": media}

    def _remove_offline_folders(self, run_id: str, root: str | None) -> None:
        """Remove the folders that earlier calls have written for this W&B run."""
        for folder in Path(root).glob(f"*wandb/offline-run-*-{run_id}*") if root else ():
            shutil.rmtree(folder)
        for name in (self._run / layout.WANDB).list_folders():
            if name.startswith("offline-run-") and run_id in name:
                self._run.remove(f"{layout.WANDB}/{name}")

    def _store_offline_folder(self, temporary: Path) -> None:
        """Copy an offline run that was written to the temporary folder to the run's storage."""
        for file in temporary.glob(f"{layout.WANDB}/offline-run-*/**/*"):
            if file.is_file():
                self._run.write(file.relative_to(temporary).as_posix(), file.read_bytes())


def _config_of(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the W&B config for the contents of a run's `run.json`."""
    provenance = {name: metadata[name] for name in ("versions", "git_commit")}
    params = redact_all(metadata["params"])  # An earlier release may have stored a secret.
    return dict(_as_plain_data({**metadata["settings"], "raytrainer": provenance, **params}))


def _as_plain_data(value: Any) -> Any:
    """Escape the strings in JSON data that W&B's client cannot encode, or takes for artifacts."""
    if isinstance(value, dict):
        return {_as_plain_data(key): _as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_plain_data, value))
    if not isinstance(value, str):
        return value
    is_reference = value.startswith("wandb-artifact://") or value == "artifactVersion"
    return " " * is_reference + value.encode(errors="backslashreplace").decode()


def _media_key(name: str) -> str:
    """Return a key for an image, text or histogram that clashes with no number's or W&B's own."""
    key = sanitize_key(name, r"\w\-. /", _MEDIA_KEY_LENGTH)
    is_taken = key in ("step", "epoch") or key.startswith(("_", "step/", "train/", "valid/"))
    return f"media/{key}" if is_taken else key
