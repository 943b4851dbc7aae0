"""Reads a file of `torch.save` without running its pickled code.

`torch.load(weights_only=True)` refuses a file that names any class or function which is not on its
allowlist. Here each such name is allowed as a stand-in, which only records its arguments.
"""

from __future__ import annotations

import argparse
import contextlib
import pickletools
import tempfile
import threading
import zipfile
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch

from raytrainer.errors import CheckpointError
from raytrainer.storage.files import CHUNK_BYTES, Files, wrap_storage_errors
from raytrainer.storage.read_progress import report_read_progress
from raytrainer.text import one_line

_ALLOWLIST_LOCK = threading.Lock()  # torch has one allowlist for the whole process.
_FACTORIES = {cls.__name__: cls for cls in (int, float, list, dict, set)} | {"long": int}
# The opcodes that use an object, and what torch's unpickler needs that object to be.
_USES = {"SETITEM": "dict", "SETITEMS": "dict", "APPEND": "list", "APPENDS": "list"}
_USES |= {"REDUCE": "class", "NEWOBJ": "class"}


class Unbuilt:
    """Stands in for a pickled object, and holds the values from which it would have been built.

    Each class or function that the file names becomes a subclass, whose `pickled_name` is its name.
    """

    pickled_name: ClassVar[str] = ""
    pickled_arguments: Any = ()
    pickled_state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.pickled_state = state

    def __deepcopy__(self, memo: Any) -> Unbuilt:
        return self

    def __repr__(self) -> str:
        return f"<unbuilt {self.pickled_name}>"


def load_torch_file(file: Files) -> Any:
    """Return the contents of a file of `torch.save`, with its tensors mapped into host memory.

    NumPy's numbers and arrays, Python's containers and `argparse.Namespace` are rebuilt. A subclass
    of dict or list becomes a plain one, and any other object an `Unbuilt`.

    Raises:
        CheckpointError: The file is missing, damaged or of another format.
    """
    with wrap_storage_errors(file, "read"), _on_local_disk(file) as path:
        try:
            return _load(path)
        except PermissionError:
            raise
        except zipfile.BadZipFile as error:
            problem = f"is truncated or damaged, or torch.save has not written it: {error}"
        except Exception as error:
            # torch's own advice is to unpickle the file, and the reason is in the error before it.
            cause = (error.__context__ or error) if "weights_only" in str(error) else error
            problem = f"cannot be read without running pickled code, or is damaged: {cause}"
    raise CheckpointError(one_line(f"{file} {problem}"))


@contextlib.contextmanager
def _on_local_disk(file: Files) -> Iterator[str]:
    """Yield the path of a file, or of a temporary copy if this machine's disk does not have it."""
    if not file.exists():
        raise CheckpointError(f"{file} is missing")
    if file.is_local and type(file) is Files:  # A subclass reads another machine's disk.
        yield file.root
        return
    with tempfile.NamedTemporaryFile() as copy:  # A mapping outlives the file's name.
        for chunk in file.chunks(""):
            copy.write(chunk)
            report_read_progress()
        copy.flush()
        yield copy.name


def _load(path: str) -> Any:
    """Verify and load the file at `path`, with a stand-in for each name that torch would refuse."""
    with zipfile.ZipFile(path) as archive:
        _verify(archive)
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if not pickles:
            raise zipfile.BadZipFile("the archive has no data.pkl")
        uses = _find_uses(archive.read(pickles[0]))
    containers: dict[int, tuple[Any, Unbuilt]] = {}
    with _ALLOWLIST_LOCK:
        allowed = [
            (_stand_in(name, uses.get(name.rpartition(".")[2], ""), containers), name)
            for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        ]
        with torch.serialization.safe_globals([*allowed, _Result]):
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return _rebuild_data(loaded, containers, {})


def _verify(archive: zipfile.ZipFile) -> None:
    """Raise `BadZipFile` if a member fails its checksum, which torch does not compare."""
    for member in archive.infolist():
        if member.CRC:  # torch can be told to compute none.
            with archive.open(member) as stream:
                while stream.read(CHUNK_BYTES):
                    report_read_progress()


def _find_uses(data: bytes) -> dict[str, str]:
    """Return how a pickle uses the results of each class or function, by disassembling it.

    The keys are names without their modules, and the values are those of `_USES`.
    """
    stack: list[Any] = []  # A pair of a name and whether it was called stands for each object.
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    uses: dict[str, str] = {}
    for opcode, argument, _ in pickletools.genops(data):
        kind, before = opcode.name, opcode.stack_before
        if kind == "MARK":
            marks.append(len(stack))
        elif kind.endswith("PUT"):
            memo[argument] = stack[-1]
        elif kind.endswith("GET"):
            stack.append(memo[argument])
        elif kind == "GLOBAL":
            stack.append((str(argument).rpartition(" ")[2].rpartition(".")[2], False))
        else:
            start = len(stack) - len(before)
            if pickletools.markobject in before:
                start = marks.pop() - before.index(pickletools.markobject)
            name, is_called = stack[start] if start < len(stack) else ("", False)
            if is_called and kind in _USES:
                uses[name] = _USES[kind]
            is_passed_on = kind in _USES or kind == "BUILD"
            stack[start:] = [(name * is_passed_on, is_passed_on)] * len(opcode.stack_after)
    return uses


class _Result(Unbuilt):
    """Stands in for a class or a function that another pickled function would have returned."""

    pickled_name = "object"

    def __init__(self, *arguments: Any) -> None:
        self.pickled_arguments = arguments


def _stand_in(name: str, use: str, containers: dict[int, tuple[Any, Unbuilt]]) -> type:
    """Return the class that takes the place of the pickled class or function `name`.

    torch's unpickler adds items only to plain containers. So if the pickle has that `use` for the
    object, the class creates a container, and enters it in `containers` with its `Unbuilt`.
    """
    if name == "argparse.Namespace":
        return argparse.Namespace

    def create(cls: type[Unbuilt], *arguments: Any) -> Any:
        unbuilt = object.__new__(cls)
        unbuilt.pickled_arguments = arguments
        if use not in ("dict", "list"):
            return _Result if use == "class" else unbuilt
        container: Any = OrderedDict() if use == "dict" else []
        containers[id(container)] = container, unbuilt
        return container

    return type(name.rpartition(".")[2], (Unbuilt,), {"pickled_name": name, "__new__": create})


def _rebuild_data(
    value: Any, containers: dict[int, tuple[Any, Unbuilt]], done: dict[int, tuple[Any, Any]]
) -> Any:
    """Replace the stand-ins for plain data in `value`, such as NumPy's numbers, with that data.

    `done` has each object that was visited with its result, by the object's id.
    """
    if id(value) in done:
        return done[id(value)][1]
    if not isinstance(value, dict | list | tuple | Unbuilt | argparse.Namespace):
        return value
    done[id(value)] = value, value
    result = value
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _rebuild_data(item, containers, done)
    elif isinstance(value, list):
        value[:] = [_rebuild_data(item, containers, done) for item in value]
    elif type(value) is tuple:
        result = tuple(_rebuild_data(item, containers, done) for item in value)
    elif not isinstance(value, tuple):
        _rebuild_data(vars(value), containers, done)
    if isinstance(value, Unbuilt):
        result = _as_data(value, value, ())
    elif id(value) in containers:
        result = _as_data(containers[id(value)][1], value, value)
    done[id(value)] = value, result
    return result


def _as_data(unbuilt: Unbuilt, otherwise: Any, items: Any) -> Any:
    """Return the plain data that `unbuilt` and its `items` describe, or else `otherwise`."""
    name, arguments, state = unbuilt.pickled_name, unbuilt.pickled_arguments, unbuilt.pickled_state
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        if name == "collections.deque":
            return deque(items, *arguments[1:])
        if name == "collections.defaultdict":
            return defaultdict(_FACTORIES[arguments[0].__name__], items)
        if name == "builtins.frozenset":
            return frozenset(*arguments)
        if name == "builtins.bytes" and not arguments:
            return b""
        if name.startswith("numpy.") and name.endswith(".multiarray.scalar"):
            return np.frombuffer(arguments[1], _numeric_dtype(arguments[0]))[0]
        if name.startswith("numpy.") and name.endswith(".multiarray._reconstruct"):
            _, shape, dtype, is_fortran, data = state
            flat = np.frombuffer(data, _numeric_dtype(dtype)).copy()
            return flat.reshape(shape, order="F" if is_fortran else "C")
    return otherwise


def _numeric_dtype(unbuilt: Unbuilt) -> np.dtype[Any]:
    """Return the NumPy dtype that a stand-in describes. Raise `ValueError` unless it is numeric."""
    dtype: np.dtype[Any] = np.dtype(unbuilt.pickled_state[1] + unbuilt.pickled_arguments[0])
    if dtype.kind not in "biufc":
        raise ValueError(f"{dtype} is not numeric")
    return dtype
