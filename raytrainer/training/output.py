"""`predict(output=)`: each worker writes its own predictions, a leg of the pass at a time.

After each leg, worker 0 notes how far all have got. A later call removes what lies beyond that.
"""

from __future__ import annotations

import base64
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
from raytrainer.data.feed import Feed, Piece, Window
from raytrainer.data.nested import fingerprint, tensors_in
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

    `identity` is what the predictions depend on. If that lacks the first batch, the data is a
    stream: a later call reads it from its start, and compares the first window when it comes.

    If the data has its own split, a row's place is known only at the end. Until then the files are
    drafts, with each worker's own numbering.
    """

    files: Files
    feed: Feed
    group: Group
    faults: Faults
    identity: dict[str, Any]
    call: str
    guard: Callable[[], None]

    def __post_init__(self) -> None:
        self.start, self.length = 0, 1  # The next leg's windows.
        self._is_stream, self._first = self.identity["first batch"] is None, 0
        self._noted: dict[str, Any] = {
            "identity": self.identity,
            "windows": 0,
            "counts": [0] * (self.group.size if self.feed.own_split else 1),  # Of samples.
            "firsts": None,  # The fingerprints of the first window.
            "schema": base64.b64encode(pa.schema([]).serialize()).decode(),
            "settled": 0,  # The parts from this window on have that schema.
            "complete": False,
        }
        self._tables: list[tuple[tuple[int, int], int, pa.Table | None]] = []
        self._began = time.monotonic()

    @property
    def done(self) -> int:
        return int(self._noted["windows"])

    def open(self) -> bool:
        """Returns whether the data must be read."""
        self._noted = self.faults.on_first(self._take_up)
        with self._all_doing("read"):
            if self.files.read_json(_PROGRESS) != self._noted:
                raise ConfigError(
                    f"output: worker {self.group.rank} does not see {self.files} as worker 0 does. "
                    "Use a shared folder or an object store."
                )
        compares = self._is_stream
        self.start, self.length = (0, max(self.done, 1)) if compares else (self.done, 1)
        return compares or not self._noted["complete"]

    def see_first(self, window: Window | None) -> None:
        if window is not None and self._is_stream:
            own = [[piece.batch, tensors_in(piece.batch)] for piece in window.pieces]
            self._first = fingerprint(
                own if self.feed.own_split else [window.fingerprint, window.contents]
            )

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
        noted, counts = self._noted, self._noted["counts"]
        tables = [table for *_, table in self._tables if table is not None]
        own = (
            [(place, samples) for place, samples, _ in self._tables],
            list({table.schema: None for table in tables}),
            self._first,
            _LEG_BYTES / max(sum(table.nbytes for table in tables), 1),
            _LEG_SECONDS / max(time.monotonic() - self._began, 1e-9),
        )
        pieces, schemas, firsts, *rooms = zip(*self.group.gather(own), strict=True)
        with self._all_doing("write to"):
            if self._is_stream and self.start == 0:
                self._compare(list(firsts[: len(counts)]))
            schema = self._widened([schema for each in schemas for schema in each])
            places = {}
            for place, rank, samples in sorted(
                (place, rank, samples)
                for rank, held in enumerate(pieces)
                for place, samples in held
            ):
                counter = rank if self.feed.own_split else 0
                places[place, rank] = counts[counter] + np.arange(samples)
                counts[counter] += samples
            if tables:
                index = [places[p, self.group.rank] for p, _, t in self._tables if t is not None]
                draft = "_" if self.feed.own_split else ""
                name = f"{draft}part-{self.start:012d}-{self.group.rank:05d}.parquet"
                self._write(name, np.concatenate(index), tables, schema)
        wrote, self.start = self.start >= self.done, self.start + self.length
        self.length = max(int(self.length * min(2, *map(min, rooms))), 1) if wrote else 1
        self._tables, self._began = [], time.monotonic()
        if wrote and not noted["complete"]:
            noted["windows"] = self.start
            self.faults.on_first(self._note)

    def finish(self) -> None:
        """Give the drafts their places, and the early parts the columns that came later."""
        noted = self._noted
        if noted["complete"]:
            return
        parts = self.faults.on_first(lambda: [part[0] for part in self._parts()])
        with self._all_doing("write to"):
            for part in filter(
                None, map(_PART.fullmatch, parts[self.group.rank :: self.group.size])
            ):
                draft = part[0].startswith("_")
                if draft or (not self.feed.own_split and int(part[1]) < noted["settled"]):
                    table = pq.read_table(pa.BufferReader(self.files.read(part[0])))
                    index = table["index"].to_numpy() + draft * sum(noted["counts"][: int(part[2])])
                    rest = [table.drop_columns("index")]
                    self._write(part[0].lstrip("_"), index, rest, self._widened([]))
        noted["complete"] = True
        self.faults.on_first(self._note)

    def _take_up(self) -> dict[str, Any]:
        with naming(self.files, "write to"):
            before = self.files.read_json(_PROGRESS)
            if not before and any(not name.startswith(".") for name in self.files.names()):
                raise ConfigError(f"output: {self.files} holds other files. Use an empty folder.")
            for key, value in self.identity.items() if before else ():
                if before.get("identity", {}).get(key) != value:
                    raise self._other(f"with another {key}")
            same_split = len(before.get("counts", ())) == len(self._noted["counts"])
            # Earlier versions left drafts of RayData, in an order that cannot be found again.
            has_drafts = any(part[0].startswith("_") for part in self._parts())
            goes_on = same_split and (self.feed.own_split or not has_drafts)
            if before.get("complete") and before["call"] != self.call and not goes_on:
                raise self._other("that this data cannot be compared with")
            if before.get("complete") or goes_on:
                self._noted = before
            self._noted |= {"call": self.call, "mark": uuid.uuid4().hex}
            self._note()
            for part in self._parts():
                if int(part[1]) >= self.done:
                    self.files.remove(part[0])
        return self._noted

    def _compare(self, firsts: list[int]) -> None:
        if self._noted["firsts"] not in (None, firsts):
            raise self._other("with another first batch")
        self._noted["firsts"] = firsts

    def _other(self, which: str) -> ConfigError:
        return ConfigError(
            f"output: {self.files} holds predictions {which}. Remove it, or use another folder."
        )

    def _widened(self, schemas: list[pa.Schema]) -> pa.Schema:
        """A later batch may bring a key or a type that the first did not show."""
        before = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self._noted["schema"])))
        try:
            schema = pa.unify_schemas([before, *schemas], promote_options="permissive")
        except pa.ArrowException as error:
            raise ConfigError(f"The predictions differ in form between pieces: {error}") from None
        if schema != before:
            text = base64.b64encode(schema.serialize()).decode()
            self._noted |= {"schema": text, "settled": self.start}
        return schema

    def _note(self) -> None:
        with naming(self.files, "write to"):
            self.guard()
            self.files.write_json(_PROGRESS, self._noted)
            for part in self._parts() if self._noted["complete"] else ():
                if part[0].startswith("_"):
                    self.files.remove(part[0])

    def _parts(self) -> list[re.Match[str]]:
        return list(filter(None, map(_PART.fullmatch, self.files.names())))

    def _write(self, name: str, index: Any, tables: list[pa.Table], schema: pa.Schema) -> None:
        table = pa.concat_tables([schema.empty_table(), *tables], promote_options="permissive")
        pq.write_table(table.add_column(0, "index", [index]), sink := pa.BufferOutputStream())
        self.files.write(name, memoryview(sink.getvalue()), guard=self.guard)

    @contextlib.contextmanager
    def _all_doing(self, what: str) -> Iterator[None]:
        with self.faults.held("in predict"), naming(self.files, what):
            yield
        self.faults.agree()
