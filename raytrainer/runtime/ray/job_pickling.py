"""Pickles the user's objects for other processes, with the modules that define them.

It also handles the torch objects that cloudpickle would drop, refuse, or put on the wrong GPU.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import inspect
import io
import os
import pickle
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import ray
from ray import cloudpickle

from raytrainer.errors import ConfigError
from raytrainer.redaction import register_secrets, secrets_to_send
from raytrainer.utils.machine import is_user_file

_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
# torch pickles these dtypes in a form that only `torch.load` reads.
_UNREADABLE = tuple(
    f"torch.{name}" for name in ("float8", "float4", "uint16", "uint32", "uint64", "complex32")
)
_SHARED_BYTES = 8 << 20
_SOURCE_BYTES = 50 << 20
_target_device: ContextVar[Any] = ContextVar("target_device", default=None)


@contextlib.contextmanager
def unpickling_to(device: Any) -> Iterator[None]:
    """Make GPU tensors and devices that are unpickled in the block go to `device`."""
    token = _target_device.set(device)
    try:
        yield
    finally:
        _target_device.reset(token)


def reduce_torch_object(value: Any) -> Any:
    """Return a `__reduce__` tuple for a torch object that plain pickling mishandles, else None.

    Examples are a tensor with gradient hooks or a float8 dtype, a CUDA device or storage, a
    parametrized layer, and the module `torch.backends.cudnn`.
    """
    if isinstance(value, ModuleType):  # Such as torch.backends.cudnn, a module of its own class.
        name = value.__name__
        if type(value) is not ModuleType and sys.modules.get(name) is value:
            return importlib.import_module, (name,)
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        hooks = [
            (register, hook)
            for attribute, register in _HOOKS.items()
            for hook in (getattr(value, attribute) or {}).values()
        ]
        if hooks:
            return (*value.__reduce_ex__(5), hooks, None, None, _register_hooks)
        if type(value) is torch.Tensor and str(value.dtype).startswith(_UNREADABLE):
            integer_dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[
                value.itemsize
            ]
            return _view_as_dtype, (value.detach().view(integer_dtype), value.dtype)
    elif torch and isinstance(value, torch.device):
        if value.type == "cuda" and value.index is not None:
            return _rebuild_device, (value.index,)
    elif (
        torch and isinstance(value, torch.TypedStorage) and (raw := value._untyped_storage).is_cuda
    ):
        as_bytes = torch.empty(0, dtype=torch.uint8, device=raw.device).set_(raw)
        return _rebuild_storage, (as_bytes.cpu(), value.dtype, raw.device)
    elif torch and type(value).__module__ == "torch.nn.utils.parametrize":
        kind = torch.nn.utils.parametrize.type_before_parametrizations(value)
        if kind is not type(
            value
        ):  # torch has made a class for this layer, which refuses pickling.
            state = kind.__getstate__(value), list(value.parametrizations)
            return object.__new__, (kind,), state, None, None, _parametrize
    return None


class PortableTensors(dict[str, Any]):
    """Holds a state dict so that any pickler can send it, even with dtypes such as float8.

    It unpickles as a plain dict.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: _Reduced.of(value) for name, value in self.items()},)


@dataclass
class _Reduced:
    """Wraps a torch object that plain pickling mishandles, and unpickles as that object.

    The wrapper holds a custom `__reduce__` tuple for the object, so any pickler can send it.
    """

    parts: tuple[Any, ...]

    @classmethod
    def of(cls, value: Any) -> Any:
        """Wrap a torch object that plain pickling mishandles, and return other values as is."""
        return cls(parts) if (parts := reduce_torch_object(value)) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return self.parts


def _rebuild_device(index: int) -> Any:
    """Unpickle a CUDA device as the device given to `unpickling_to`, or else as `cuda:index`."""
    import torch

    return _target_device.get() or torch.device("cuda", index)


def _rebuild_storage(as_bytes: Any, dtype: Any, device: Any) -> Any:
    """Unpickle a GPU storage from its bytes."""
    return as_bytes.to(device, copy=True).view(dtype)._typed_storage()


def _view_as_dtype(tensor: Any, dtype: Any) -> Any:
    """Restore a tensor's `dtype`, such as float8, after it was pickled as same-width integers."""
    return tensor.view(dtype)


def _parametrize(module: Any, state: tuple[Any, list[str]]) -> None:
    """Give an unpickled layer its attributes, and the properties of its parametrized tensors."""
    from torch.nn.utils import parametrize

    attributes, names = state
    module.__setstate__(attributes)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)


def _register_hooks(tensor: Any, hooks: list[tuple[str, Any]]) -> None:
    """Register an unpickled tensor's gradient hooks again."""
    requires_grad = tensor.requires_grad  # A hook stays when its tensor is frozen.
    for register, hook in hooks:
        getattr(tensor.requires_grad_(), register)(hook)
    tensor.requires_grad_(requires_grad)


@dataclass(frozen=True)
class ImportPaths:
    """Holds what a worker needs to import the same modules as the driver.

    That is the driver's `sys.path`, working folder and environment variables, and the user's source
    files.
    """

    node: str
    folder: str
    path: list[str]
    sources: dict[str, bytes]
    environment: Mapping[str, str | None] = field(default_factory=dict)  # `None` unsets.
    reimports: bool = False  # Whether an actor must unload the user's modules of earlier jobs.

    @classmethod
    def capture(cls, *, with_sources: bool) -> ImportPaths:
        """Capture `sys.path`, the working folder and, if `with_sources`, the user's modules."""
        node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else ""
        path = [os.path.abspath(entry) for entry in sys.path]
        return cls(node, os.getcwd(), path, _user_sources() if with_sources else {})

    def adopt(self) -> None:
        """Give this process the driver's importable modules, working folder and environment."""
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        if ray.get_runtime_context().get_node_id() == self.node:
            sys.path[:0] = [entry for entry in self.path if entry not in sys.path]
        elif self.sources:
            folder = _source_folder(frozenset(self.sources.items()))
            for name, text in self.sources.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text)
            if str(folder) not in sys.path:
                sys.path.insert(0, str(folder))
        importlib.invalidate_caches()


@dataclass(frozen=True)
class PickledJob:
    """Holds a pickled job and what is needed to import its modules.

    Large arrays of the data stay in Ray's object store, with one copy for each machine.
    """

    import_paths: ImportPaths
    stream: bytes
    arrays: list[np.ndarray]
    secrets: set[str] = field(init=False, repr=False)  # The receiver must redact these.

    def __post_init__(self) -> None:
        object.__setattr__(self, "secrets", secrets_to_send(self.stream))

    def load(self, device: Any = None) -> tuple[Any, Any]:
        """Unpickle and return the job's two parts: its code, such as the model, and its data sets.

        Tensors that were on one of the driver's GPUs are put on `device`.
        """
        self.import_paths.adopt()
        register_secrets(self.secrets)
        # torch warns about each batch made from an array that it must not write to.
        warnings.filterwarnings("ignore", "The given (NumPy array|buffer) is not writable")
        reader = pickle.Unpickler(io.BytesIO(self.stream), buffers=self.arrays)
        with unpickling_to(device):
            return reader.load(), reader.load()


def pack(
    code: Any, data: Any, named: Mapping[str, Any], advice: str = ", or use workers=0"
) -> tuple[bytes, list[np.ndarray]]:
    """Pickle `code` and `data` for the workers, and return the bytes and the data's large arrays.

    An object that occurs in both stays one object. If pickling fails, a `ConfigError` names the
    culprit from `named`, which maps the user's argument names to the objects being pickled.
    `advice` is appended to that error's message.
    """
    stream = io.BytesIO()
    arrays: list[np.ndarray] = []

    def keep_in_stream(buffer: pickle.PickleBuffer) -> bool:
        if not writer.sharing or buffer.raw().nbytes < _SHARED_BYTES:
            return True
        arrays.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    writer: Any = _JobPickler(stream, 5, keep_in_stream)  # type: ignore[no-untyped-call]
    try:
        writer.dump(code)
        writer.sharing = True
        writer.dump(data)
    except Exception as error:
        culprits = (_find_unpicklable(name, value, set()) for name, value in named.items())
        raise ConfigError(
            f"{next(filter(None, culprits), 'Something')} cannot be sent to the workers: {error}. "
            "Create it on the worker instead (in on_start, or in a function that builds the "
            f"model or the data){advice}."
        ) from None
    return stream.getvalue(), arrays


def make_copier(
    code: Any, data: Any, named: Mapping[str, Any], folder: str
) -> Callable[[], tuple[Any, Any]]:
    """Return a function that copies `code` and `data` as a worker would receive them.

    Large arrays are written to files in `folder` and mapped copy-on-write, so each copy needs
    memory only for the pages that it modifies.
    """
    stream, arrays = pack(code, data, named, ". Even with workers=0, check needs copies")
    paths = [Path(folder, f".array-{number}") for number in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        array.tofile(path)

    def copies() -> tuple[Any, Any]:
        buffers = [np.memmap(path, mode="c") for path in paths]
        reader = _FreshClassUnpickler(io.BytesIO(stream), buffers=buffers)
        return reader.load(), reader.load()

    return copies


class _FreshClassUnpickler(pickle.Unpickler):
    """Unpickles each class defined in the user's script as a new class, so the original is intact.

    In the process that pickled a class, cloudpickle would reuse the original class and overwrite
    its methods with copies.
    """

    def find_class(self, module: str, name: str) -> Any:
        result = super().find_class(module, name)
        if name in ("_make_skeleton_class", "_make_skeleton_enum"):
            return lambda *parts: result(*parts[:-2], None, parts[-1])
        return result


class _JobPickler(cloudpickle.CloudPickler):
    """Extends cloudpickle to torch objects that it gets wrong, such as tensors with hooks.

    While `sharing` is set, plain CPU tensors are pickled as protocol 5 buffers, so that the workers
    on a machine can share one copy of a large tensor.
    """

    sharing = False

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if (result := reduce_torch_object(value)) is not None:
            return result
        if self.sharing and torch and type(value) is torch.Tensor:
            # torch would pickle a view's whole storage, once for every view.
            plain = value.is_cpu and value.layout == torch.strided and not value.is_quantized
            if plain and value.numel() and not (value.requires_grad or vars(value)):
                raw = value.resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
                return _tensor_from_buffer, (
                    pickle.PickleBuffer(raw),
                    value.dtype,
                    tuple(value.shape),
                )
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def _tensor_from_buffer(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Unpickle a tensor as a view of `buffer`, without copying."""
    import torch

    return torch.frombuffer(buffer, dtype=dtype).view(shape)


def _find_unpicklable(path: str, value: Any, seen: set[int]) -> str | None:
    """Name the innermost object in `value` that cannot be pickled, or return None if all can be.

    The result has the object's path and type, such as `model.lock (a lock)`. `path` is the
    expression that names `value` itself.
    """
    if id(value) in seen:
        return None
    seen.add(id(value))
    with contextlib.suppress(Exception):
        cloudpickle.dumps(value)
        return None
    inner = (_find_unpicklable(path + step, part, seen) for step, part in _children(value))
    return next(filter(None, inner), f"{path} (a {type(value).__name__})")


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that `value` refers to, each after its accessor, such as `.x` or `[0]`."""
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        yield from ((f" -> {k}", part) for k, part in {**used.globals, **used.nonlocals}.items())
    elif inspect.ismethod(value):
        yield ".__self__", value.__self__
    elif isinstance(value, functools.partial):
        yield from ((f".{k}", getattr(value, k)) for k in ("func", "args", "keywords"))
    elif isinstance(value, Mapping):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    else:
        attributes = getattr(value, "__dict__", {})
        attributes = {**attributes.get("_modules", {}), **attributes}  # A model's submodules.
        yield from ((f".{name}", part) for name, part in attributes.items())


@functools.lru_cache(maxsize=1)
def _source_folder(sources: Hashable) -> Path:
    """Return a temporary folder into which a worker writes the user's source files, to import them.

    The folder is reused until the function is called with different `sources`.
    """
    folder = tempfile.mkdtemp(prefix="raytrainer-modules-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _user_sources() -> dict[str, bytes]:
    """Return the user's Python source files by relative path, to send to other machines.

    These are the user's imported modules, and the modules and packages in the script's folder.
    """
    script = getattr(sys.modules["__main__"], "__file__", None)
    script_folder = Path(script).resolve().parent if script else Path.cwd()
    files: dict[str, Path] = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if (
            isinstance(file, str)
            and file.endswith(".py")
            and _is_user_path(file)
            and name != "__main__"
        ):
            leaf = "/__init__.py" if file.endswith("__init__.py") else ".py"
            files[name.replace(".", "/") + leaf] = Path(file)
    if _is_user_path(f"{script_folder}/"):
        packages = [marker.parent for marker in script_folder.glob("*/__init__.py")]
        nested = (file for package in packages for file in package.rglob("*.py"))
        for file in (*script_folder.glob("*.py"), *nested):
            files.setdefault(file.relative_to(script_folder).as_posix(), file)
    sources, bytes_left = {}, _SOURCE_BYTES
    for name, file in files.items():
        with contextlib.suppress(OSError):
            if not name.startswith("raytrainer/") and (size := file.stat().st_size) <= bytes_left:
                sources[name], bytes_left = file.read_bytes(), bytes_left - size
    return sources


def _is_user_path(path: str) -> bool:
    """Return whether `path` is absolute and belongs to the user's code."""
    return os.path.isabs(path) and is_user_file(path)
