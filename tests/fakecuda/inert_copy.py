"""Copies a shared library so that loading the copy runs none of its static initializers.

    python inert_copy.py libtorch_cuda.so COPY

The initializers of torch's CUDA library register its kernels and hooks. Without them the library
still has the symbols that torch links to, and the simulator can register its own.
"""

import shutil
import struct
import sys

PT_DYNAMIC, DT_INIT_ARRAYSZ = 2, 27


def disable_initializers(file):
    """Set the length of the table of initializers to 0, in a 64-bit little-endian ELF file."""

    def read(layout, offset):
        file.seek(offset)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))

    table, header_size, count = read("<Q14xHH", 32)
    segments = [read("<I4xQ16xQ", table + n * header_size) for n in range(count)]
    ((start, size),) = (place for kind, *place in segments if kind == PT_DYNAMIC)
    (entry,) = (at for at in range(start, start + size, 16) if read("<q", at) == (DT_INIT_ARRAYSZ,))
    file.seek(entry + 8)
    file.write(bytes(8))


if __name__ == "__main__":
    with open(shutil.copyfile(*sys.argv[1:]), "r+b") as copy:
        disable_initializers(copy)
