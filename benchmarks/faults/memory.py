"""Checks that a worker's memory does not grow with the recoveries that it survives."""

import gc
import json
import os
from collections import defaultdict

import torch

import raytrainer as rt
from faults.supervisor import CheckFailedError

_FILE = "memory.jsonl"
_SAMPLED_STEP = 3  # By this step after a recovery, the gradient buckets have been rebuilt.
_NOISE_BYTES = 512  # A shard of the model's weights is more than three times as large.
# A first save or a first replica may allocate a buffer for good. Only a leak keeps doing so.
_ALLOWED_RISES = 2


class MemoryCallback(rt.Callback):
    """Records the bytes of this worker's tensors, once after each recovery."""

    def __init__(self, folder):
        self._path, self._steps = folder / _FILE, 0

    def on_start(self, context):
        self._steps = 0

    def on_step_end(self, context):
        self._steps += 1
        if self._steps == _SAMPLED_STEP:
            sample = [os.getpid(), context.world_size, context.rank, _tensor_bytes(context.device)]
            with open(self._path, "a") as file:
                file.write(json.dumps(sample) + "\n")


def _tensor_bytes(device):
    """Return the allocated bytes on a GPU, or those of all tensors that Python can see on a CPU."""
    gc.unfreeze()  # A worker freezes what it has built, which would hide the first model.
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    plain = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    with torch.no_grad():
        storages = [tensor.untyped_storage() for tensor in plain if tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def check_growth(run):
    """Raise `CheckFailedError` if the memory of any worker of a finished run kept rising.

    Returns the number of workers that survived enough recoveries for that to show.
    """
    highest, changes = {}, defaultdict(list)
    for line in (run.folder / _FILE).read_text().splitlines():
        pid, workers, rank, size = json.loads(line)
        key = pid, workers, rank  # A worker's share of the state depends on the last two.
        if key in highest:
            changes[pid].append(size - highest[key])
        highest[key] = max(size, highest.get(key, 0))
    for pid, differences in changes.items():
        if len(rises := [n for n in differences if n > _NOISE_BYTES]) > _ALLOWED_RISES:
            raise CheckFailedError(f"Recoveries raised the memory of pid {pid} by {rises} bytes")
    return sum(len(differences) > _ALLOWED_RISES for differences in changes.values())
