"""Describes a dataset by digests that depend on no seed, no cluster and no folder."""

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

from raytrainer.data.ray_data import StreamLostError, block_ops, seeded_plan
from raytrainer.data.ray_data.execution import Execution

_ROWS = 1024
_HIDDEN = re.compile(r"/[._]")
_REORDERING = (*seeded_plan.SHUFFLES, "Repartition", "StreamingRepartition")
_BLOCKING = ("Sort", "TopN", "Aggregate", "Join")  # No row comes out until all have gone in.


def of(pickled: bytes) -> dict[str, str | int | None]:
    """Return named facts, each None if it is unknown. It reads the first rows once or twice."""
    operators = seeded_plan.operators(seeded_plan.repeatable(pickled, 0, 0))
    sources = [each for each in operators if not each.input_dependencies]
    facts: dict[str, str | int | None] = {
        "source rows": _total([_attempt(_rows_of, each) for each in sources]),
        "source bytes": _total([_attempt(_bytes_of, each) for each in sources]),
        "filters": _hex([_selection(each) for each in operators if _selection(each)]),
        "columns": None,
        "first rows": None,
    }
    if first := _attempt(_first_rows, pickled):
        has_code = any(
            seeded_plan.get(each, "fn") or seeded_plan.get(each, "exprs") for each in operators
        )
        again = _attempt(_first_rows, pickled) or {} if has_code else first
        # A column that differs between the two is augmented, or made anew as a UUID is.
        stable = sorted(item for item in first.items() if item in again.items())
        facts |= {"columns": _hex(sorted(first)), "first rows": _hex(stable) if stable else None}
    return facts


def _attempt(find: Callable[[Any], Any], subject: Any) -> Any:
    """Return None in place of an error, which the pass over the data will raise in its turn."""
    try:
        return find(subject)
    except StreamLostError:
        raise
    except Exception:
        return None


def _hex(value: Any) -> str:
    return f"{block_ops.digest(value):08x}"


def _total(counts: list[Any]) -> int | None:
    return None if None in counts else int(sum(counts))


def _rows_of(source: Any) -> int | None:
    return source.infer_metadata().num_rows  # type: ignore[no-any-return]


def _bytes_of(source: Any) -> int | None:
    """Return the size of the files that it reads, if it reads any."""
    if seeded_plan.kind(source) != "ListFiles":
        return _total(seeded_plan.get(source, "datasource")._file_sizes())
    files, found = source.filesystem, source.filesystem.get_file_info(source.paths)
    for folder in [each for each in found if each.type == FileType.Directory]:
        inside = files.get_file_info(FileSelector(folder.path, recursive=True))
        skip = len(folder.path.rstrip("/"))
        found += [each for each in inside if not _HIDDEN.search(each.path, skip)]
    endings = tuple(source.file_extensions or [""])
    return sum(each.size for each in found if each.is_file and each.base_name.endswith(endings))


def _selection(operator: Any) -> list[Any]:
    """Describe an operator that drops rows, since the first rows may not show what it drops."""
    if seeded_plan.kind(operator) == "Limit":
        return [seeded_plan.get(operator, "limit")]
    if seeded_plan.kind(operator) != "Filter":
        return []
    if (expression := seeded_plan.get(operator, "predicate_expr")) is not None:
        return [repr(expression)] if "RANDOM" not in repr(expression).upper() else []
    code = getattr(seeded_plan.get(operator, "fn"), "__code__", None)
    named = (seeded_plan.get(operator, "fn_kwargs") or {}).values()
    values = [*_constants(code), *(seeded_plan.get(operator, "fn_args") or ()), *named]
    return [repr(each) for each in values if isinstance(each, int | float)]


def _constants(code: CodeType | None) -> Iterator[Any]:
    for value in code.co_consts if code else ():
        yield from _constants(value) if isinstance(value, CodeType) else [value]


def _first_rows(pickled: bytes) -> dict[str, int]:
    """Return a digest of each column of the first rows, as they come without any shuffle."""
    dataset = seeded_plan.repeatable(pickled, 0, 0)
    dataset._logical_plan._dag = _unshuffled(dataset._logical_plan.dag)
    blocking = (
        each for each in seeded_plan.operators(dataset) if seeded_plan.kind(each) in _BLOCKING
    )
    if (first := next(blocking, None)) is not None:
        dataset._logical_plan._dag = first.input_dependencies[0]
    execution, blocks, row = Execution(dataset.limit(_ROWS), 1), [], 0
    with contextlib.closing(execution):
        while True:
            reply = execution.after(0, row)
            blocks += ray.get([block.ref for block in reply.blocks])
            row = reply.blocks[-1].stop if reply.blocks else row
            if reply.ended:
                break
    columns = block_ops.to_numpy(blocks) if blocks else {}
    return {name: block_ops.digest(column) for name, column in columns.items()}


def _unshuffled(operator: Any) -> Any:
    """Take the operators that only reorder rows out of a plan, which is changed in place."""
    inputs = operator.input_dependencies
    inputs[:] = map(_unshuffled, inputs)
    if seeded_plan.kind(operator) in _REORDERING:
        return inputs[0]
    if hasattr(indexer := seeded_plan.get(operator, "file_indexer"), "_num_actors"):
        indexer._num_actors = 1  # Each is a new process, and few footers are needed.
    if seeded_plan.kind(operator) == "MapBatches":
        seeded_plan.put(operator, "fn", _with_fixed_draws(seeded_plan.get(operator, "fn")))
    return operator


def _with_fixed_draws(function: Any) -> Any:
    """Two executions could not show that a function draws once for a batch, and mostly alike."""
    call = function.__call__ if inspect.isclass(function) else function
    lazy = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
    if any(is_lazy(call) for is_lazy in lazy):
        return function

    def seeded(*arguments: Any, **options: Any) -> Any:
        with _fixed_draws():
            return call(*arguments, **options)

    if inspect.isclass(function):
        return type(function.__name__, (function,), {"__call__": seeded})
    return functools.wraps(function, updated=())(seeded)


@contextlib.contextmanager
def _fixed_draws() -> Iterator[None]:
    """Seed the global generators, and give them back as they were: the process runs other tasks."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(0)
        yield
