"""`predict(output=)`: each worker writes its own predictions, a leg of the pass at a time.

After each leg, worker 0 notes how far all have got. A later call removes what lies beyond that.

Check that a folder of predictions is this job's before `predict` continues it.
"""

from __future__ import annotations

import base64
import contextlib
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.data.loader import Microbatch, StepBatch, StepLoader
from raytrainer.data.parquet.encoding import encode_predictions
from raytrainer.distributed.mesh import Mesh
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.identity.facts import Identity, differences, mismatch_error
from raytrainer.identity.learner import CODE_PART
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.storage.if_exists import move_aside
from raytrainer.train.errors import ErrorSync
from raytrainer.train.predictions import MicrobatchPredictions
from raytrainer.utils.pytree import (
    combine_fingerprints,
    fingerprint,
    is_same_fingerprint,
    tensors_in,
)
from raytrainer.utils.seeding import derive_seed

_PART = re.compile(r"_?part-(\d{12})-(\d{5})\.parquet")
_LEG_SECONDS = 10.0
_LEG_BYTES = 64 << 20


@dataclass(kw_only=True)
class PredictionIdentity:
    """What a folder's predictions depend on.

    Attributes:
        exact: The fingerprints that every release has stored, such as of the weights.
        job: The model, the code and the data, as a run's identity has them. Only rank 0 needs it.
    """

    files: Files
    exact: dict[str, Any]
    job: Identity
    if_exists: str

    def check(self, progress: dict[str, Any]) -> None:
        """Raise a `ConfigError` if the folder's progress record is that of another job."""
        stored = progress.get("identity", {})
        if other := [k for k, v in self.exact.items() if not is_same_fingerprint(stored.get(k), v)]:
            raise self.refusal(f"another {key}" for key in other)
        found = list(differences(progress.get("job", {}), self.job))
        if any(each.part != CODE_PART for each in found):
            raise self.refusal(found)
        if found and self.if_exists != "resume" and not progress.get("failed_in_code"):
            raise self.refusal(found, "keep the rows that it has")

    def refusal(self, found: Iterable[object], resume: str | None = None) -> ConfigError:
        return mismatch_error(
            f"output: {self.files} holds another job's predictions", found, resume
        )


@dataclass
class StreamDigest:
    """The number of a stream's batches that one rank has read, and a fingerprint of them all.

    A batch may be seen again, when the workers start over with smaller microbatches.
    """

    per_rank: bool
    batches: int = 0
    value: int = 0
    _seen: dict[int, int] = field(default_factory=dict)

    def see(self, number: int, window: StepBatch) -> None:
        held = (
            [piece.batch for piece in window.microbatches]
            if self.per_rank
            else list(window.samples)
        )
        self._seen[number] = fingerprint([list(window.lengths), held])

    def settle(self) -> list[int]:
        """Add the batches that were seen since the last call, and return both numbers."""
        for number in sorted(self._seen):
            self.batches, self.value = number + 1, derive_seed(self.value, self._seen.pop(number))
        return [self.batches, self.value]


class _PendingRows(NamedTuple):
    """One microbatch's predictions. `place` is its window and its number in that."""

    place: tuple[int, int]
    predicted: MicrobatchPredictions
    table: pa.Table | None

    def indices(self, first: int) -> Any:
        """Return each row's index. `first` is the position of the microbatch in the data."""
        samples, keys = self.predicted.samples, self.predicted.keys
        assert samples is not None
        return first + samples if keys is None else np.array(keys)


@dataclass(kw_only=True)
class PredictionWriter:
    """Every worker makes the same calls, but for `add`.

    If the `identity` lacks the first batch, the data is a stream: a later call reads it from its
    start, and compares all the batches that were predicted before it writes anything.

    If the data has its own split, a row's place is known only at the end. Until then the files are
    drafts, with each worker's own numbering.
    """

    files: Files
    feed: StepLoader
    mesh: Mesh
    faults: ErrorSync
    identity: PredictionIdentity
    call: str
    guard: Callable[[], None]

    def __post_init__(self) -> None:
        self.start, self.length = 0, 1  # The next leg's windows.
        self._is_stream, self._first = self.identity.exact["first batch"] is None, 0
        self._digest = StreamDigest(self.feed.is_presharded)
        self._noted: dict[str, Any] = {
            "identity": self.identity.exact,
            "windows": 0,
            "counts": [0] * (self.mesh.data.size if self.feed.is_presharded else 1),  # Of samples.
            "firsts": None,  # The fingerprints of the first window.
            "read": None,  # Each `StreamDigest` of the windows that are done.
            "schema": base64.b64encode(pa.schema([]).serialize()).decode(),
            "settled": 0,  # The parts from this window on have that schema.
            "complete": False,
            "index": "sample",  # Without this key, `index` counts the rows that were collated.
        }
        self._tables: list[_PendingRows] = []
        self._rechecks = False
        # Each microbatch's place, first index and samples, and whether those are consecutive.
        self._rechecked: list[tuple[tuple[int, int], int | None, int, bool]] = []
        self._began = time.monotonic()

    @property
    def done(self) -> int:
        return int(self._noted["windows"])

    def open(self, *, by_position: bool) -> bool:
        """Return whether the data must be read.

        Unless the data's indices are `by_position`, an older folder's rows must be rechecked.
        """
        self._noted = self.faults.broadcast_result(self._take_up)
        with self._all_doing("read"):
            if self.files.read_json(layout.PREDICTIONS).get("mark") != self._noted["mark"]:
                raise ConfigError(
                    f"output: worker {self.mesh.world.rank} does not see {self.files} as worker 0 "
                    "does. Use a shared folder or an object store."
                )
        self._rechecks = "index" not in self._noted and not by_position
        compares = self._is_stream or self._rechecks
        self.start, self.length = (0, max(self.done, 1)) if compares else (self.done, 1)
        return compares or not self._noted["complete"]

    def see(self, number: int, window: StepBatch) -> None:
        """Note a window that is about to be visited. Raise if a complete folder ends before it."""
        if not self._is_stream:
            return
        counter, read = self.mesh.data.rank * self.feed.is_presharded, self._noted.get("read")
        if self._noted["complete"] and read and number >= read[counter][0]:
            raise self.identity.refusal(
                [f"the data had {read[counter][0]:,} batches, and has more"]
            )
        if self.feed.is_presharded or self.mesh.data.rank == 0:
            self._digest.see(number, window)
        if number == 0:
            own = [[piece.batch, tensors_in(piece.batch)] for piece in window.microbatches]
            shared = [window.fingerprint, window.content_fingerprint]
            self._first = (
                fingerprint(own) if self.feed.is_presharded else combine_fingerprints(shared)
            )

    def add(self, window: int, piece: Microbatch, predicted: MicrobatchPredictions) -> None:
        """Keep a microbatch's rows for the leg's end. Samples without any keep their places."""
        table = None if predicted.preds is None else encode_predictions(predicted.preds)
        rows = _PendingRows((window, piece.number), predicted._replace(preds=None), table)
        self._tables.append(rows)

    def recheck(self, window: int, piece: Microbatch) -> None:
        """Note the samples of a microbatch that an earlier version has predicted."""
        if self._rechecks:
            origins, positions = piece.origin, list(range(piece.origin.loaded))
            keys = list(origins.keys or ())
            first = keys[0] if keys and isinstance(keys[0], int) else None
            in_order = keys == ([] if first is None else [first + each for each in positions])
            in_order = in_order and list(origins.order) == positions
            self._rechecked.append(((window, piece.number), first, origins.loaded, in_order))

    def start_over(self) -> None:
        self._tables, self._rechecked = [], []

    def end_leg(self) -> None:
        noted, counts = self._noted, self._noted["counts"]
        tables = [rows.table for rows in self._tables if rows.table is not None and len(rows.table)]
        own = (
            [(rows.place, rows.predicted.loaded) for rows in self._tables],
            list({table.schema: None for table in tables}),
            self._first,
            self._digest.settle(),
            _LEG_BYTES / max(sum(table.nbytes for table in tables), 1),
            _LEG_SECONDS / max(time.monotonic() - self._began, 1e-9),
        )
        pieces, schemas, firsts, read, *rooms = zip(
            *self.mesh.data.all_gather_object(own), strict=True
        )
        rechecked = self.mesh.data.all_gather_object(self._rechecked) if self._rechecks else []
        with self._all_doing("write to"):
            if self._is_stream and self.start == 0:
                self._compare(list(firsts[: len(counts)]), list(read[: len(counts)]))
            noted["read"] = list(read[: len(counts)])
            if self._rechecks:
                self._check_counted([each for held in rechecked for each in held])
            schema = self._widened([schema for each in schemas for schema in each])
            places = {}
            for place, rank, samples in sorted(
                (place, rank, samples)
                for rank, held in enumerate(pieces)
                for place, samples in held
            ):
                counter = rank if self.feed.is_presharded else 0
                places[place, rank] = counts[counter]
                counts[counter] += samples
            if tables:
                index = [
                    rows.indices(places[rows.place, self.mesh.data.rank])
                    for rows in self._tables
                    if rows.table is not None and len(rows.table)
                ]
                draft = "_" if self.feed.is_presharded else ""
                name = f"{draft}part-{self.start:012d}-{self.mesh.data.rank:05d}.parquet"
                self._write(name, np.concatenate(index), tables, schema)
        wrote, self.start = self.start >= self.done, self.start + self.length
        self.length = max(int(self.length * min(2, *map(min, rooms))), 1) if wrote else 1
        self._tables, self._began = [], time.monotonic()
        if wrote and not noted["complete"]:
            noted["windows"] = self.start
            self.faults.broadcast_result(self._note)

    def finish(self) -> None:
        """Give the drafts their places, and the early parts the columns that came later."""
        noted = self._noted
        if noted["complete"]:
            return
        parts = self.faults.broadcast_result(lambda: [part[0] for part in self._parts()])
        with self._all_doing("write to"):
            for part in filter(
                None, map(_PART.fullmatch, parts[self.mesh.world.rank :: self.mesh.world.size])
            ):
                draft = part[0].startswith("_")
                if draft or (not self.feed.is_presharded and int(part[1]) < noted["settled"]):
                    table = pq.read_table(pa.BufferReader(self.files.read(part[0])))
                    index = table["index"].to_numpy()
                    if draft:
                        index = index + sum(noted["counts"][: int(part[2])])
                    rest = [table.drop_columns("index")]
                    self._write(part[0].lstrip("_"), index, rest, self._widened([]))
        noted["complete"] = True
        self.faults.broadcast_result(self._note)

    def note_failure(self) -> None:
        """After the user's code has raised: a later call may continue with that code mended."""
        if self.mesh.world.rank == 0:
            with contextlib.suppress(CheckpointError), wrap_storage_errors(self.files, "write to"):
                if stored := self.files.read_json(layout.PREDICTIONS):
                    self.guard()
                    self.files.write_json(layout.PREDICTIONS, stored | {"failed_in_code": True})
        self.mesh.world.barrier()  # The driver ends all workers as soon as one reports.

    def _take_up(self) -> dict[str, Any]:
        with wrap_storage_errors(self.files, "write to"):
            before = self.files.read_json(layout.PREDICTIONS)
            if not before and any(not name.startswith(".") for name in self.files.list_names()):
                raise ConfigError(f"output: {self.files} holds other files. Use an empty folder.")
            if before and self.identity.if_exists == "restart" and before["call"] != self.call:
                move_aside(self.files)
                before = {}
            if not before.get("windows"):  # It holds no prediction, so it belongs to nobody.
                before = {}
            if before:
                self.identity.check(before)
            same_split = len(before.get("counts", ())) == len(self._noted["counts"])
            # Earlier versions left drafts of RayData, in an order that cannot be found again.
            has_drafts = any(part[0].startswith("_") for part in self._parts())
            goes_on = same_split and (self.feed.is_presharded or not has_drafts)
            if before.get("complete") and before["call"] != self.call and not goes_on:
                raise self.identity.refusal(["the data was split for another number of workers"])
            if before.get("complete") or goes_on:
                self._noted = before
            self._noted = self._noted | {"call": self.call, "job": self.identity.job}
            self._noted.pop("failed_in_code", None)
            if "mark" not in self._noted:  # Else nothing is written until the data has matched.
                self._noted["mark"] = uuid.uuid4().hex
                self._note()
            for part in self._parts():
                if int(part[1]) >= self.done:
                    self.files.remove(part[0])
        return self._noted

    def _compare(self, firsts: list[int], read: list[list[int]]) -> None:
        if not all(map(is_same_fingerprint, self._noted["firsts"] or (), firsts)):
            raise self.identity.refusal(["another first batch"])
        if self._noted.get("read") not in (None, read):
            raise self.identity.refusal(["the data has other or fewer batches after its first"])
        self._noted["firsts"] = firsts

    def _check_counted(self, microbatches: list[Any]) -> None:
        """Raise a `ConfigError` unless counting these microbatches' rows gave the right indices."""
        count = 0
        for _, first, samples, in_order in sorted(microbatches, key=lambda each: each[0]):
            if not in_order or first not in (None, count):
                raise self.identity.refusal(["an earlier raytrainer gave them other indices"])
            count += samples
        self._noted["index"], self._rechecks, self._rechecked = "sample", False, []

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
        with wrap_storage_errors(self.files, "write to"):
            self.guard()
            self.files.write_json(layout.PREDICTIONS, self._noted)
            for part in self._parts() if self._noted["complete"] else ():
                if part[0].startswith("_"):
                    self.files.remove(part[0])

    def _parts(self) -> list[re.Match[str]]:
        return list(filter(None, map(_PART.fullmatch, self.files.list_names())))

    def _write(self, name: str, index: Any, tables: list[pa.Table], schema: pa.Schema) -> None:
        table = pa.concat_tables([schema.empty_table(), *tables], promote_options="permissive")
        pq.write_table(table.add_column(0, "index", [index]), sink := pa.BufferOutputStream())
        self.files.write(name, memoryview(sink.getvalue()), guard=self.guard)

    @contextlib.contextmanager
    def _all_doing(self, what: str) -> Iterator[None]:
        with self.faults.held("in predict"), wrap_storage_errors(self.files, what):
            yield
        self.faults.sync_errors()
