"""Fingerprints a Ray dataset, independently of its seed, the cluster and its files' location."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np
import ray
from pyarrow.fs import FileSelector, FileType

from raytrainer.data.ray_data import ExecutionLostError, block_ops, seeded_plan
from raytrainer.data.ray_data.execution import Execution

_DIGESTED_ROWS = 1024
_HIDDEN_FILE = re.compile(r"/[._]")
_REORDERING_OPERATORS = (*seeded_plan.SHUFFLE_OPERATORS, "Repartition", "StreamingRepartition")
# These give no row until they have read all of their input.
_BLOCKING_OPERATORS = ("Sort", "TopN", "Aggregate", "Join")


def dataset_facts(pickled: bytes) -> dict[str, str | int | None]:
    """Return a pickled Ray dataset's size, and digests of its filters, columns and first rows.

    An unknown value is None. The dataset is executed to get its first rows. If it runs user code,
    it is executed twice, so that columns with random values can be left out of the digest.
    """
    operators = seeded_plan.operators(seeded_plan.seeded_copy(pickled, 0, 0))
    sources = [op for op in operators if not op.input_dependencies]
    facts: dict[str, str | int | None] = {
        "source rows": _sum_if_known([_compute_or_none(_source_rows, op) for op in sources]),
        "source bytes": _sum_if_known([_compute_or_none(_source_bytes, op) for op in sources]),
        "filters": _hex_digest([_describe_filter(op) for op in operators if _describe_filter(op)]),
        "columns": None,
        "first rows": None,
    }
    if first := _compute_or_none(_digest_first_rows, pickled):
        has_code = any(
            seeded_plan.get_argument(op, "fn") or seeded_plan.get_argument(op, "exprs")
            for op in operators
        )
        second = _compute_or_none(_digest_first_rows, pickled) or {} if has_code else first
        # A column that differs between the two is random, such as an augmented image or a UUID.
        stable = sorted(item for item in first.items() if item in second.items())
        facts |= {
            "columns": _hex_digest(sorted(first)),
            "first rows": _hex_digest(stable) if stable else None,
        }
    return facts


def _compute_or_none(compute: Callable[[Any], Any], subject: Any) -> Any:
    """Return `compute(subject)`, or None if it raises anything but `ExecutionLostError`.

    An error in the dataset is not lost this way, since reading the data later raises it again.
    """
    try:
        return compute(subject)
    except ExecutionLostError:
        raise
    except Exception:
        return None


def _hex_digest(value: Any) -> str:
    """Return a value's CRC as eight hexadecimal digits."""
    return f"{block_ops.digest(value):08x}"


def _sum_if_known(counts: list[Any]) -> int | None:
    """Return the sum of the counts, or None if any of them is unknown."""
    return None if None in counts else int(sum(counts))


def _source_rows(source: Any) -> int | None:
    """Return a Ray Data source operator's row count, or None if its metadata has no count."""
    return source.infer_metadata().num_rows  # type: ignore[no-any-return]


def _source_bytes(source: Any) -> int | None:
    """Return the total size of the files that a source operator reads."""
    if seeded_plan.class_name(source) != "ListFiles":
        return _sum_if_known(seeded_plan.get_argument(source, "datasource")._file_sizes())
    filesystem, entries = source.filesystem, source.filesystem.get_file_info(source.paths)
    for folder in [entry for entry in entries if entry.type == FileType.Directory]:
        inside = filesystem.get_file_info(FileSelector(folder.path, recursive=True))
        prefix_length = len(folder.path.rstrip("/"))
        entries += [entry for entry in inside if not _HIDDEN_FILE.search(entry.path, prefix_length)]
    suffixes = tuple(source.file_extensions or [""])
    return sum(
        entry.size for entry in entries if entry.is_file and entry.base_name.endswith(suffixes)
    )


def _describe_filter(operator: Any) -> list[Any]:
    """Return the arguments of a Ray Data filter or limit, or `[]` for any other operator.

    They go into the dataset's fingerprint, since a changed filter may not affect the first rows.
    """
    if seeded_plan.class_name(operator) == "Limit":
        return [seeded_plan.get_argument(operator, "limit")]
    if seeded_plan.class_name(operator) != "Filter":
        return []
    if (expression := seeded_plan.get_argument(operator, "predicate_expr")) is not None:
        return [repr(expression)] if "RANDOM" not in repr(expression).upper() else []
    code = getattr(seeded_plan.get_argument(operator, "fn"), "__code__", None)
    keyword_values = (seeded_plan.get_argument(operator, "fn_kwargs") or {}).values()
    values = [
        *_constants(code),
        *(seeded_plan.get_argument(operator, "fn_args") or ()),
        *keyword_values,
    ]
    return [repr(value) for value in values if isinstance(value, int | float)]


def _constants(code: CodeType | None) -> Iterator[Any]:
    """Yield the constants of a code object and of the functions nested in it."""
    for value in code.co_consts if code else ():
        yield from _constants(value) if isinstance(value, CodeType) else [value]


def _digest_first_rows(pickled: bytes) -> dict[str, int]:
    """Execute a pickled Ray dataset without its shuffles, and digest its first rows by column."""
    dataset = seeded_plan.seeded_copy(pickled, 0, 0)
    dataset._logical_plan._dag = _remove_shuffles(dataset._logical_plan.dag)
    blocking = (
        op
        for op in seeded_plan.operators(dataset)
        if seeded_plan.class_name(op) in _BLOCKING_OPERATORS
    )
    if (first := next(blocking, None)) is not None:
        dataset._logical_plan._dag = first.input_dependencies[0]
    execution, blocks, row = Execution(dataset.limit(_DIGESTED_ROWS), 1), [], 0
    with contextlib.closing(execution):
        while True:
            reply = execution.next_blocks(0, row)
            blocks += ray.get([block.ref for block in reply.blocks])
            row = reply.blocks[-1].stop if reply.blocks else row
            if reply.ended:
                break
    columns = block_ops.to_numpy(blocks) if blocks else {}
    return {name: block_ops.digest(column) for name, column in columns.items()}


def _remove_shuffles(operator: Any) -> Any:
    """Remove shuffles and repartitions from the Ray Data logical plan under `operator`, in place.

    Return the plan's new root operator. Its `map_batches` functions also get fixed seeds.
    """
    inputs = operator.input_dependencies
    inputs[:] = map(_remove_shuffles, inputs)
    if seeded_plan.class_name(operator) in _REORDERING_OPERATORS:
        return inputs[0]
    if hasattr(indexer := seeded_plan.get_argument(operator, "file_indexer"), "_num_actors"):
        indexer._num_actors = 1  # Each actor is a new process, and few footers are needed.
    if seeded_plan.class_name(operator) == "MapBatches":
        seeded_plan.set_argument(
            operator, "fn", _with_fixed_seeds(seeded_plan.get_argument(operator, "fn"))
        )
    return operator


def _with_fixed_seeds(function: Any) -> Any:
    """Wrap a `map_batches` function so that each call draws the same random numbers.

    This keeps the dataset's fingerprint stable. The fingerprint leaves out the columns that differ
    between two executions, but that test can miss a function that draws only once per batch, since
    its two draws often agree by chance.
    """
    call = function.__call__ if inspect.isclass(function) else function
    lazy_checks = (
        inspect.iscoroutinefunction,
        inspect.isasyncgenfunction,
        inspect.isgeneratorfunction,
    )
    if any(is_lazy(call) for is_lazy in lazy_checks):
        return function

    def seeded(*arguments: Any, **options: Any) -> Any:
        with _fixed_seeds():
            return call(*arguments, **options)

    if inspect.isclass(function):
        return type(function.__name__, (function,), {"__call__": seeded})
    return functools.wraps(function, updated=())(seeded)


@contextlib.contextmanager
def _fixed_seeds() -> Iterator[None]:
    """Seed the global random generators with 0 inside the `with` block, then restore their state.

    The state matters because this Ray worker process also runs other tasks.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(0)
        yield
