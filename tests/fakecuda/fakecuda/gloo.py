"""Makes Gloo accept GPU tensors, as it does in a CUDA build."""

import torch
import torch.distributed as dist
from fakecuda import streams


class _Staged:
    """Runs a collective on a copy in host memory."""

    def __init__(self, tensor, start):
        self._tensor, self._copy = tensor, tensor.cpu()
        self._work = start(self._copy)
        self.is_completed = self._work.is_completed

    def wait(self, *timeout):
        self._work.wait(*timeout)
        with torch.no_grad():
            self._tensor.copy_(self._copy, non_blocking=True)


def install():
    backend = dist.ProcessGroupGloo
    all_reduce, broadcast = backend.allreduce, backend.broadcast

    def staging(call, wrap):
        def method(self, given, *rest):
            tensor = given[0] if isinstance(given, list) else given
            if not tensor.is_cuda:
                return call(self, given, *rest)
            streams.check_device()
            return _Staged(tensor, lambda copy: call(self, wrap(copy), *rest))

        return method

    backend.allreduce = staging(all_reduce, lambda copy: [copy])
    backend.broadcast = staging(broadcast, lambda copy: copy)
