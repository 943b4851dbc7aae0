"""`predict(output=)`: each worker writes its own predictions, a leg of the pass at a time.

After each leg, worker 0 notes how far all have got. A later call removes what lies beyond that.
"""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.comm.group import Group
from raytrainer.data.feed import Feed, Piece
from raytrainer.data.parquet.columns import table_of
from raytrainer.errors import ConfigError
from raytrainer.storage.files import Files, naming
from raytrainer.training.faults import Faults

_PROGRESS = "_progress.json"  # Readers of Parquet pass over a name with an underscore.
_PART = re.compile(r"_?part-(\d+)-(\d+)\.parquet")
_LEG_SECONDS = 10.0
_LEG_BYTES = 64 << 20


@dataclass(kw_only=True)
class OutputFolder:
    """Every worker makes the same calls, but for `add`.

    `identity` is what the predictions depend on. If the data has its own split, a row's place is
    known only at the end. Until then the files are drafts, with each worker's own numbering.
    """

    files: Files
    feed: Feed
    group: Group
    faults: Faults
    identity: dict[str, Any]
    guard: Callable[[], None]

    def __post_init__(self) -> None:
        self.start, self.length = 0, 1  # The next leg's windows.
        self._counts = [0] * (self.group.size if self.feed.own_split else 1)  # Of samples so far.
        self._tables: list[tuple[tuple[int, int], int, pa.Table | None]] = []
        self._began = time.monotonic()

    def open(self) -> bool:
        """Returns whether anything is left to do."""
        noted = self.faults.on_first(self._take_up)
        with self._all_doing("read"):
            if self.files.read_json(_PROGRESS).get("call") != noted["call"]:
                raise ConfigError(
                    f"output: worker {self.group.rank} does not see {self.files} as worker 0 does. "
                    "Use a shared folder or an object store."
                )
        self.start, self._counts = noted["windows"], noted["counts"]
        return not noted["complete"]

    def add(self, window: int, piece: Piece, preds: Any) -> None:
        """Without `preds`, the piece's samples are left out."""
        table = None if preds is None else table_of(preds)
        samples = piece.samples if table is None or piece.counted else table.num_rows
        if table is not None and table.num_rows != samples:
            raise ConfigError(
                f"The step gives {table.num_rows} predictions for {samples} samples. For "
                "predict's output, return one row for each sample."
            )
        self._tables.append(((window, piece.number), samples, table))

    def start_over(self) -> None:
        self._tables = []

    def end_leg(self) -> None:
        own = [(place, samples) for place, samples, _ in self._tables]
        size = sum(table.nbytes for *_, table in self._tables if table is not None)
        pieces, sizes, seconds = zip(
            *self.group.gather((own, size, time.monotonic() - self._began)), strict=True
        )
        firsts = {}
        for place, rank, samples in sorted(
            (place, rank, samples) for rank, held in enumerate(pieces) for place, samples in held
        ):
            counter = rank if self.feed.own_split else 0
            firsts[place, rank] = self._counts[counter]
            self._counts[counter] += samples
        with self._all_doing("write to"):
            tables = [
                table.add_column(0, "index", [firsts[place, self.group.rank] + np.arange(samples)])
                for place, samples, table in self._tables
                if table is not None
            ]
            if tables:
                draft = "_" if self.feed.own_split else ""
                name = f"{draft}part-{self.start:012d}-{self.group.rank:05d}.parquet"
                self._write(name, pa.concat_tables(tables, promote_options="permissive"))
        self.start, self._tables, self._began = self.start + self.length, [], time.monotonic()
        room = min(2, _LEG_BYTES / max(*sizes, 1), _LEG_SECONDS / max(*seconds, 1e-9))
        self.length = max(int(self.length * room), 1)
        self.faults.on_first(self._note)

    def finish(self) -> None:
        with self._all_doing("write to"):
            for name in self._drafts(self.group.rank):
                table = pq.read_table(pa.BufferReader(self.files.read(name)))
                index = table["index"].to_numpy() + sum(self._counts[: self.group.rank])
                self._write(name[1:], table.set_column(0, "index", [index]))
        self.faults.on_first(lambda: self._note(complete=True))

    def _take_up(self) -> dict[str, Any]:
        with naming(self.files, "write to"):
            noted, names = self.files.read_json(_PROGRESS), self.files.names()
            if not noted and any(not name.startswith(".") for name in names):
                raise ConfigError(f"output: {self.files} holds other files. Use an empty folder.")
            for key, value in self.identity.items() if noted else ():
                if noted.get("identity", {}).get(key) != value:
                    raise ConfigError(
                        f"output: {self.files} holds predictions with another {key}. Remove it, or "
                        "use another folder."
                    )
            complete = noted.get("complete", False)
            same_split = self.feed.resumable and len(noted.get("counts", ())) == len(self._counts)
            if complete or same_split:
                self.start, self._counts = noted["windows"], noted["counts"]
            noted = self._note(complete)
            for part in () if complete else filter(None, map(_PART.fullmatch, names)):
                if int(part[1]) >= self.start:
                    self.files.remove(part[0])
        return noted

    def _note(self, complete: bool = False) -> dict[str, Any]:
        noted = {
            "call": uuid.uuid4().hex,
            "identity": self.identity,
            "windows": self.start,
            "counts": self._counts,
            "complete": complete,
        }
        with naming(self.files, "write to"):
            self.guard()
            self.files.write_json(_PROGRESS, noted)
            for name in self._drafts() if complete else ():
                self.files.remove(name)
        return noted

    def _drafts(self, rank: int | None = None) -> list[str]:
        names = self.files.names() if self.feed.own_split else []
        parts = filter(None, map(_PART.fullmatch, names))
        return [part[0] for part in parts if part[0][0] == "_" and rank in (None, int(part[2]))]

    def _write(self, name: str, table: pa.Table) -> None:
        pq.write_table(table, sink := pa.BufferOutputStream())
        self.files.write(name, memoryview(sink.getvalue()), guard=self.guard)

    @contextlib.contextmanager
    def _all_doing(self, what: str) -> Iterator[None]:
        with self.faults.held("in predict"), naming(self.files, what):
            yield
        self.faults.agree()
