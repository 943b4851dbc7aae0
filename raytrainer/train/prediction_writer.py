"""Writes the predictions of `predict(output=...)` as Parquet files, and resumes such a folder.

Each rank writes its own predictions, one segment (a run of consecutive batches) at a time. After
each segment, rank 0 stores a progress record of how far all ranks have got. A later `predict` call
checks that the folder was written with the same model, code and data, and removes any files beyond
the recorded progress.

Data is called presharded if it is already split by rank, so that each rank reads different batches.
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
from raytrainer.identity.comparison import Identity, differences, is_valid_identity, mismatch_error
from raytrainer.identity.learner import CODE_PART
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files, wrap_storage_errors
from raytrainer.storage.if_exists import move_aside
from raytrainer.train.error_sync import ErrorSync
from raytrainer.train.prediction_migration import (
    RowNumberCheck,
    combine_fingerprints,
    is_same_fingerprint,
)
from raytrainer.train.predictions import MicrobatchPredictions
from raytrainer.utils.hashing import fingerprint
from raytrainer.utils.pytree import tensors_in
from raytrainer.utils.seeding import derive_seed

_PART = re.compile(r"_?part-(\d{12})-(\d{5})\.parquet")
_SEGMENT_SECONDS = 10.0
_SEGMENT_BYTES = 64 << 20
_RECORD_TYPES: dict[str, Any] = {
    "identity": dict,
    "windows": int,
    "counts": list,
    "firsts": list | None,
    "schema": str,
    "settled": int,
    "complete": bool,
    "call": str,
}


def _decode_schema(text: str) -> pa.Schema:
    """Return the Arrow schema that `_progress.json` stores as base64 text."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def _has_valid_types(record: dict[str, Any]) -> bool:
    """Return whether a prediction folder's `_progress.json` has all its values, rightly typed."""
    return (
        all(isinstance(record.get(key, ...), kind) for key, kind in _RECORD_TYPES.items())
        and isinstance(record.get("read"), list | None)
        and all(isinstance(count, int) for count in record["counts"])
        and is_valid_identity(record.get("job", {}))
    )


def _is_valid_record(record: dict[str, Any], last_part: int) -> bool:
    """Return whether `_progress.json` is well formed, and agrees with itself and its folder.

    `last_part` is the number of the first batch in the folder's last Parquet file, or -1 if it has
    none. A resume deletes the files beyond the recorded batches, so a low count would lose them.
    """
    if not _has_valid_types(record):
        return False
    try:
        _decode_schema(record["schema"])
    except (ValueError, OSError):
        return False
    batches, samples = record["windows"], record["counts"]
    return (
        all(count >= 0 for count in (batches, *samples))
        and (batches > 0 or not any(samples))
        and (last_part < batches or not record["complete"])
    )


@dataclass(kw_only=True)
class PredictionIdentity:
    """Holds what a folder's predictions depend on, to tell whether `predict` may resume them.

    Attributes:
        exact: Fingerprints that must match exactly, such as the weights'. Folders from every
            raytrainer release have them.
        job: A description of the model, the code and the data, in the form that a training run
            stores. Only rank 0 needs it.
    """

    files: Files
    exact: dict[str, Any]
    job: Identity
    if_exists: str

    def check(self, progress: dict[str, Any]) -> None:
        """Raise a `ConfigError` if the folder's predictions came from other weights, code or data.

        `progress` is the folder's stored progress record. Changed code alone is accepted under
        `if_exists="resume"`, or if the earlier `predict` failed in the user's code.
        """
        stored = progress.get("identity", {})
        if other := [k for k, v in self.exact.items() if not is_same_fingerprint(stored.get(k), v)]:
            raise self.mismatch_error(f"another {key}" for key in other)
        differing = list(differences(progress.get("job", {}), self.job))
        if any(difference.part != CODE_PART for difference in differing):
            raise self.mismatch_error(differing)
        if differing and self.if_exists != "resume" and not progress.get("failed_in_code"):
            raise self.mismatch_error(differing, "keep the rows that it has")

    def mismatch_error(self, differing: Iterable[object], resume: str | None = None) -> ConfigError:
        """Return the error for an output folder that was written with another model, code or data.

        `differing` lists the differences. `resume` tells the user what `if_exists="resume"` would
        do, and is None if the folder cannot be resumed.
        """
        return mismatch_error(
            f"output: {self.files} holds another job's predictions", differing, resume
        )


@dataclass
class StreamDigest:
    """Counts and hashes the batches that a rank reads from an `IterableDataset`, for a resume.

    A batch may be observed twice, when the workers start over with smaller microbatches.
    """

    per_rank: bool
    batches: int = 0
    value: int = 0
    _seen: dict[int, int] = field(default_factory=dict)

    def observe(self, number: int, step_batch: StepBatch) -> None:
        """Hash the dataset's batch `number`, for `commit` to fold into the hash of all batches.

        Observing the same `number` again before `commit` replaces that batch's hash.
        """
        contents = (
            [microbatch.batch for microbatch in step_batch.microbatches]
            if self.per_rank
            else list(step_batch.samples)
        )
        self._seen[number] = fingerprint([list(step_batch.lengths), contents])

    def commit(self) -> list[int]:
        """Fold the newly observed batches into the running hash, and return [batch count, hash]."""
        for number in sorted(self._seen):
            self.batches, self.value = number + 1, derive_seed(self.value, self._seen.pop(number))
        return [self.batches, self.value]


class _PendingRows(NamedTuple):
    """Holds one microbatch's predictions until they are written.

    `place` is (the batch's number, the microbatch's number).
    """

    place: tuple[int, int]
    predicted: MicrobatchPredictions
    table: pa.Table | None

    def indices(self, first: int) -> Any:
        """Return the dataset index of each prediction's sample, for the Parquet `index` column.

        These are the indices that the sampler gave, if any. Otherwise a sample's index is its
        position in the microbatch plus `first`, which is the microbatch's offset in the data.
        """
        samples, keys = self.predicted.samples, self.predicted.keys
        assert samples is not None
        return first + samples if keys is None else np.array(keys)


@dataclass(kw_only=True)
class PredictionWriter:
    """Writes each rank's predictions to a folder at intervals, so that `predict` can resume.

    Every rank must make the same method calls, except that calls of `add` may differ.

    If `identity` has no fingerprint of the first batch, the data is a stream. A resumed `predict`
    then reads the stream from its start, and writes nothing until all batches that were already
    predicted have proved to be the same.

    If each rank has its own share of the data, a sample's overall index is known only at the end.
    Until then the files are drafts, in which each rank numbers its own samples from 0.
    """

    files: Files
    loader: StepLoader
    mesh: Mesh
    error_sync: ErrorSync
    identity: PredictionIdentity
    call: str
    guard: Callable[[], None]

    def __post_init__(self) -> None:
        self.start, self.length = 0, 1  # The next segment's first batch, and its batch count.
        self._is_stream, self._first_fingerprint = self.identity.exact["first batch"] is None, 0
        self._digest = StreamDigest(self.loader.is_presharded)
        self._record: dict[str, Any] = {
            "identity": self.identity.exact,
            "windows": 0,  # The number of batches that are done.
            # This counts the samples that are done, for each rank if the data is presharded.
            "counts": [0] * (self.mesh.data.size if self.loader.is_presharded else 1),
            "firsts": None,  # The fingerprints of the first batch.
            "read": None,  # Each `StreamDigest` of the batches that are done.
            "schema": base64.b64encode(pa.schema([]).serialize()).decode(),
            "settled": 0,  # The parts from this batch on have that schema.
            "complete": False,
            "index": "sample",  # Without this key, `index` counts the rows that were collated.
        }
        self._pending_rows: list[_PendingRows] = []
        self._row_numbers: RowNumberCheck | None = None
        self._segment_began = time.monotonic()

    @property
    def batches_done(self) -> int:
        """Return the number of batches whose predictions are stored."""
        return int(self._record["windows"])

    def open(self, *, by_position: bool) -> bool:
        """Start or resume writing predictions to the output folder. This is a collective.

        Return False if the folder is complete, and need not be verified by reading the data again.
        It must be verified if the data is an `IterableDataset`, or if an older raytrainer version
        wrote it and so numbered the predictions 0, 1, 2 and so on. `by_position` says that the
        samples' indices are just their positions in the data, so that those numbers need no check.
        """
        self._record = self.error_sync.broadcast_result(self._claim_folder)
        with self._syncing_storage_errors("read"):
            if self.files.read_json(layout.PREDICTIONS).get("mark") != self._record["mark"]:
                raise ConfigError(
                    f"output: worker {self.mesh.world.rank} does not see {self.files} as worker 0 "
                    "does. Use a shared folder or an object store."
                )
        has_row_numbers = "index" not in self._record and not by_position
        self._row_numbers = RowNumberCheck() if has_row_numbers else None
        compares = self._is_stream or has_row_numbers
        self.start, self.length = (
            (0, max(self.batches_done, 1)) if compares else (self.batches_done, 1)
        )
        return compares or not self._record["complete"]

    def observe_batch(self, number: int, step_batch: StepBatch) -> None:
        """Fingerprint an `IterableDataset`'s next batch, so that a resume can detect changed data.

        Raise if the output folder is marked complete but the data now has more batches.
        """
        if not self._is_stream:
            return
        counter, read = self.mesh.data.rank * self.loader.is_presharded, self._record.get("read")
        if self._record["complete"] and read and number >= read[counter][0]:
            raise self.identity.mismatch_error(
                [f"the data had {read[counter][0]:,} batches, and has more"]
            )
        if self.loader.is_presharded or self.mesh.data.rank == 0:
            self._digest.observe(number, step_batch)
        if number == 0:
            contents = [
                [microbatch.batch, tensors_in(microbatch.batch)]
                for microbatch in step_batch.microbatches
            ]
            shared = [step_batch.fingerprint, step_batch.content_fingerprint]
            self._first_fingerprint = (
                fingerprint(contents) if self.loader.is_presharded else combine_fingerprints(shared)
            )

    def add(
        self, batch_number: int, microbatch: Microbatch, predicted: MicrobatchPredictions
    ) -> None:
        """Buffer a microbatch's predictions until `end_segment` writes them.

        A sample that has no prediction still uses up its index, so later indices do not shift.
        """
        table = None if predicted.preds is None else encode_predictions(predicted.preds)
        rows = _PendingRows(
            (batch_number, microbatch.number), predicted._replace(preds=None), table
        )
        self._pending_rows.append(rows)

    def recheck(self, batch_number: int, microbatch: Microbatch) -> None:
        """Record a microbatch's sample indices, to verify the indices in an older output folder.

        Older raytrainer versions numbered the predictions 0, 1, 2 and so on. `end_segment` checks
        that those numbers equal the samples' own indices. For any other folder this does nothing.
        """
        if self._row_numbers is not None:
            self._row_numbers.add(batch_number, microbatch)

    def start_over(self) -> None:
        """Discard the buffered predictions that have not been written yet."""
        self._pending_rows = []
        if self._row_numbers is not None:
            self._row_numbers = RowNumberCheck()

    def end_segment(self) -> None:
        """Write the predictions buffered since the last write, and choose when to write next.

        This also records how far the ranks have got. It is a collective.
        """
        record, counts = self._record, self._record["counts"]
        tables = [
            rows.table for rows in self._pending_rows if rows.table is not None and len(rows.table)
        ]
        local = (
            [(rows.place, rows.predicted.loaded) for rows in self._pending_rows],
            list({table.schema: None for table in tables}),
            self._first_fingerprint,
            self._digest.commit(),
        )
        by_size = _SEGMENT_BYTES / max(sum(table.nbytes for table in tables), 1)
        by_time = _SEGMENT_SECONDS / max(time.monotonic() - self._segment_began, 1e-9)
        growth = self.mesh.world.all_reduce_object(min(2, by_size, by_time), min)
        microbatches, schemas, firsts, read = zip(
            *self.mesh.data.all_gather_object(local), strict=True
        )
        row_numbers, self._row_numbers = self._row_numbers, None
        are_indices_right = row_numbers is None or row_numbers.all_gather_result(self.mesh.data)
        with self._syncing_storage_errors("write to"):
            if self._is_stream and self.start == 0:
                self._check_same_stream(list(firsts[: len(counts)]), list(read[: len(counts)]))
            record["read"] = list(read[: len(counts)])
            if not are_indices_right:
                raise self.identity.mismatch_error(
                    ["an earlier raytrainer gave them other indices"]
                )
            if row_numbers is not None:
                record["index"] = "sample"
            schema = self._widen_schema([schema for item in schemas for schema in item])
            places = {}
            for place, rank, samples in sorted(
                (place, rank, samples)
                for rank, rank_items in enumerate(microbatches)
                for place, samples in rank_items
            ):
                counter = rank if self.loader.is_presharded else 0
                places[place, rank] = counts[counter]
                counts[counter] += samples
            if tables and self.mesh.peers.rank == 0:  # Its peers have the same predictions.
                index = [
                    rows.indices(places[rows.place, self.mesh.data.rank])
                    for rows in self._pending_rows
                    if rows.table is not None and len(rows.table)
                ]
                draft = "_" if self.loader.is_presharded else ""
                name = f"{draft}part-{self.start:012d}-{self.mesh.data.rank:05d}.parquet"
                self._write(name, np.concatenate(index), tables, schema)
        wrote, self.start = self.start >= self.batches_done, self.start + self.length
        self.length = max(int(self.length * growth), 1) if wrote else 1
        self._pending_rows, self._segment_began = [], time.monotonic()
        if wrote and not record["complete"]:
            record["windows"] = self.start
            self.error_sync.broadcast_result(self._write_record)

    def finish(self) -> None:
        """Finalize the Parquet files, and mark the output folder as complete. This is a collective.

        Files in which each rank numbered its own samples from 0 are rewritten with indices into the
        whole dataset. Files that lack a column which only later batches had are rewritten with that
        column.
        """
        record = self._record
        if record["complete"]:
            return
        parts = self.error_sync.broadcast_result(lambda: [part[0] for part in self._list_parts()])
        with self._syncing_storage_errors("write to"):
            for part in filter(
                None, map(_PART.fullmatch, parts[self.mesh.world.rank :: self.mesh.world.size])
            ):
                draft = part[0].startswith("_")
                if draft or (not self.loader.is_presharded and int(part[1]) < record["settled"]):
                    table = pq.read_table(pa.BufferReader(self.files.read(part[0])))
                    index = table["index"].to_numpy()
                    if draft:
                        index = index + sum(record["counts"][: int(part[2])])
                    rest = [table.drop_columns("index")]
                    self._write(part[0].lstrip("_"), index, rest, self._widen_schema([]))
        record["complete"] = True
        self.error_sync.broadcast_result(self._write_record)

    def record_failure(self) -> None:
        """Note in the output folder that the user's code has raised.

        A later `predict` may then resume the folder although the code has changed.
        """
        if self.mesh.world.rank == 0:
            with contextlib.suppress(CheckpointError), wrap_storage_errors(self.files, "write to"):
                if stored := self.files.read_json(layout.PREDICTIONS):
                    self.guard()
                    self.files.write_json(layout.PREDICTIONS, stored | {"failed_in_code": True})
        self.mesh.world.barrier()  # The driver ends all workers as soon as one reports.

    def _claim_folder(self) -> dict[str, Any]:
        """On rank 0, check that `predict` may write to the output folder, and return its progress.

        The result is the folder's stored record of how far `predict` has got, or a new record.
        Parquet files of batches beyond that point are removed.
        """
        with wrap_storage_errors(self.files, "write to"):
            before = self._read_record()
            if not before and any(not name.startswith(".") for name in self.files.list_names()):
                raise ConfigError(f"output: {self.files} holds other files. Use an empty folder.")
            if before and self.identity.if_exists == "restart" and before["call"] != self.call:
                move_aside(self.files)
                before = {}
            if not before.get("windows"):  # It holds no prediction, so it belongs to nobody.
                before = {}
            if before:
                self.identity.check(before)
            same_split = len(before.get("counts", ())) == len(self._record["counts"])
            # Earlier versions left drafts of RayData, in an order that cannot be found again.
            has_drafts = any(part[0].startswith("_") for part in self._list_parts())
            can_continue = same_split and (self.loader.is_presharded or not has_drafts)
            if before.get("complete") and before["call"] != self.call and not can_continue:
                raise self.identity.mismatch_error(
                    ["the data was split for another number of workers"]
                )
            if before.get("complete") or can_continue:
                self._record = before
            self._record = self._record | {"call": self.call, "job": self.identity.job}
            self._record.pop("failed_in_code", None)
            # "mark" is a random id of the folder. With one, nothing is written until data matches.
            if "mark" not in self._record:
                self._record["mark"] = uuid.uuid4().hex
                self._write_record()
            for part in self._list_parts():
                if int(part[1]) >= self.batches_done:
                    self.files.remove(part[0])
        return self._record

    def _read_record(self) -> dict[str, Any]:
        """Return the output folder's stored progress record, or an empty dict if it has none.

        A damaged record raises `DamagedError`, except that `if_exists="restart"` moves the folder
        aside.
        """
        try:
            record = self.files.read_json(layout.PREDICTIONS)
            last_part = max((int(part[1]) for part in self._list_parts()), default=-1)
            if record and not _is_valid_record(record, last_part):
                path = self.files / layout.PREDICTIONS
                raise DamagedError(f"{path} is damaged: a value is missing or impossible")
        except DamagedError as error:
            if self.identity.if_exists != "restart":
                raise DamagedError(
                    f"{error}. Without it, nothing shows which predictions the folder holds. Use "
                    'an empty folder, or pass if_exists="restart" to move this one aside.'
                ) from None
            move_aside(self.files)
            return {}
        return record

    def _check_same_stream(self, firsts: list[int], read: list[list[int]]) -> None:
        """Raise a `ConfigError` if a resumed `predict` reads other data than the earlier one did.

        This checks an `IterableDataset`'s batches against the hashes stored in the output folder.
        For each rank whose data is compared, `firsts` has the hash of its first batch, and `read`
        has the number of batches that it has read and their combined hash.
        """
        if not all(map(is_same_fingerprint, self._record["firsts"] or (), firsts)):
            raise self.identity.mismatch_error(["another first batch"])
        if self._record.get("read") not in (None, read):
            raise self.identity.mismatch_error(
                ["the data has other or fewer batches after its first"]
            )
        self._record["firsts"] = firsts

    def _widen_schema(self, schemas: list[pa.Schema]) -> pa.Schema:
        """Merge Arrow `schemas` into the output folder's schema, and return the result.

        A later batch's predictions may bring new columns or wider types.
        """
        before = _decode_schema(self._record["schema"])
        try:
            schema = pa.unify_schemas([before, *schemas], promote_options="permissive")
        except pa.ArrowException as error:
            raise ConfigError(
                f"The predictions differ in form between microbatches: {error}"
            ) from None
        if schema != before:
            text = base64.b64encode(schema.serialize()).decode()
            self._record |= {"schema": text, "settled": self.start}
        return schema

    def _write_record(self) -> None:
        """Write to the output folder how far `predict` has got, so that a later call can resume.

        Once all predictions are written, also remove the draft Parquet files, whose names begin
        with an underscore.
        """
        with wrap_storage_errors(self.files, "write to"):
            self.guard()
            self.files.write_json(layout.PREDICTIONS, self._record)
            for part in self._list_parts() if self._record["complete"] else ():
                if part[0].startswith("_"):
                    self.files.remove(part[0])

    def _list_parts(self) -> list[re.Match[str]]:
        """Return a regex match for the name of each Parquet file in the output folder.

        Group 1 is the number of the file's first batch, and group 2 the rank that wrote it.
        """
        return list(filter(None, map(_PART.fullmatch, self.files.list_names())))

    def _write(self, name: str, index: Any, tables: list[pa.Table], schema: pa.Schema) -> None:
        """Write tables as one Parquet file, with `index` as its first column."""
        table = pa.concat_tables([schema.empty_table(), *tables], promote_options="permissive")
        pq.write_table(table.add_column(0, "index", [index]), sink := pa.BufferOutputStream())
        self.files.write(name, memoryview(sink.getvalue()), guard=self.guard)

    @contextlib.contextmanager
    def _syncing_storage_errors(self, verb: str) -> Iterator[None]:
        """Run a block of storage operations on every rank, and raise on all if any has failed."""
        with self.error_sync.capturing("in predict"), wrap_storage_errors(self.files, verb):
            yield
        self.error_sync.sync_errors()
