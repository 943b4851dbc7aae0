"""Replaces the functions of `torch.cuda` with simulated ones."""

import contextlib
import os
import socket
from types import SimpleNamespace

import torch
from fakecuda import streams
from fakecuda.kernels import generators
from fakecuda.shim import native

_started_in = []  # The pid of the process that has initialized CUDA.


def count():
    """Return the number of visible devices."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        int(os.environ["FAKECUDA"]) if visible is None else len(visible.replace(",", " ").split())
    )


def start():
    """Initialize CUDA, which fails in a child that was forked after that, as it really does."""
    if _is_forked():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if not count():
        raise RuntimeError("No CUDA GPUs are available")
    _started_in[:] = [os.getpid()]
    torch.cuda.default_generators = generators[: count()]
    torch.cuda._initialized = True  # Without it, checkpointing would not restore a generator.


def _is_forked():
    return _started_in not in ([], [os.getpid()])


def index_of(device=None):
    """Return the index of `device`, or of the current device."""
    start()
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index >= count():
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return native.get_device() if index is None else index


def properties(device=None):
    index, visible = index_of(device), os.environ.get("CUDA_VISIBLE_DEVICES")
    uuid = f"{socket.gethostname()}-{visible.split(',')[index] if visible else index}"
    sizes = {"major": 9, "minor": 0, "multi_processor_count": 1, "total_memory": 1 << 36}
    return SimpleNamespace(name="Simulated GPU", uuid=uuid, **sizes)


@contextlib.contextmanager
def _switched(get, put, value):
    before = get()
    put(before if value is None else value)
    try:
        yield
    finally:
        put(before)


class OnDevice:
    """Implements the context manager `torch.cuda.device`."""

    def __init__(self, device):
        self._switch = _switched(native.get_device, native.set_device, index_of(device))

    def __enter__(self):
        self._switch.__enter__()

    def __exit__(self, *error):
        self._switch.__exit__(*error)


def _seed_all(seed):
    for generator in generators:
        generator.manual_seed(int(seed))


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _install_storages():
    """Patch `UntypedStorage`, which in a CPU build cannot be created or resized on a GPU."""
    clone, move = torch.UntypedStorage.clone, torch.UntypedStorage.to

    def cloned(storage):
        return _as_bytes(storage).clone().untyped_storage() if storage.is_cuda else clone(storage)

    def moved(storage, *, device, non_blocking=False):
        if torch.device(device).type != "cuda":
            return move(storage, device=device, non_blocking=non_blocking)
        return _as_bytes(storage).to(device).untyped_storage()

    torch.UntypedStorage.clone, torch.UntypedStorage.to = cloned, moved
    resize = torch.UntypedStorage.resize_

    def resized(storage, size):
        if not storage.is_cuda:
            return resize(storage, size)
        storage.allocation = None
        native.resize(storage._cdata, size)
        return storage

    torch.UntypedStorage.resize_ = resized
    write = torch.UntypedStorage._write_file
    torch.UntypedStorage._write_file = lambda storage, *rest: write(storage.cpu(), *rest)


def install():
    vars(torch.cuda).update(
        is_available=lambda: count() > 0,
        device_count=count,
        init=start,
        _lazy_init=start,
        is_initialized=lambda: _started_in == [os.getpid()],
        _is_in_bad_fork=_is_forked,
        current_device=index_of,
        set_device=lambda device: native.set_device(index_of(device)),
        device=OnDevice,
        get_device_properties=properties,
        is_bf16_supported=lambda including_emulation=True: True,
        Stream=streams.Stream,
        Event=streams.Event,
        current_stream=lambda device=None: streams.current(),
        default_stream=lambda device=None: streams.default,
        set_stream=lambda stream: native.set_stream(stream.number),
        stream=lambda on: _switched(native.get_stream, native.set_stream, on and on.number),
        synchronize=lambda device=None: streams.host_waits(streams.everything()),
        is_current_stream_capturing=lambda: False,
        set_sync_debug_mode=lambda mode: setattr(streams.device, "warns", mode == "warn"),
        manual_seed=lambda seed: generators[index_of()].manual_seed(int(seed)),
        manual_seed_all=_seed_all,
        get_rng_state=lambda device=None: generators[index_of(device)].get_state(),
        set_rng_state=lambda state, device=None: generators[index_of(device)].set_state(state),
        empty_cache=streams.check_device,
        memory_allocated=lambda device=None: native.allocated(index_of(device)),
        max_memory_allocated=lambda device=None: native.most_allocated(index_of(device)),
        reset_peak_memory_stats=lambda device=None: native.forget_most(index_of(device)),
    )
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.Tensor.record_stream = streams.record_stream
    _install_storages()
