"""Counts the bytes of the tensors that one thread creates, which RSS can only estimate."""

import itertools
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorMemory(TorchDispatchMode):
    """Records when each storage that an operator returns is created and freed, while it is entered.

    It sees backward passes and code under `no_grad`, but not the scratch space inside a kernel.

    Attributes:
        most_elements: The number of elements in the largest storage so far.
    """

    def __init__(self):
        super().__init__()
        self.most_elements = 0
        self._numbers = weakref.WeakKeyDictionary()  # The number of each storage that is alive.
        self._changes = []  # Each is the number of a storage, and the bytes that come or go.
        self._excluded = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        inputs = dict(_storages((args, kwargs)))
        for storage, item_size in _storages(result):
            if storage not in inputs and storage not in self._numbers:
                number = self._numbers[storage] = len(self._changes)
                self._changes.append((number, storage.nbytes()))
                weakref.finalize(storage, self._changes.append, (number, -storage.nbytes()))
                self.most_elements = max(self.most_elements, storage.nbytes() // item_size)
        return result

    def exclude(self, tensors):
        """Leave the storages of these tensors out of `peak_bytes`, for their whole lifetime."""
        self._excluded.update(self._numbers.get(storage) for storage, _ in _storages(tensors))

    def peak_bytes(self):
        """Return the most bytes that were alive at once, apart from the excluded storages."""
        counted = (change for number, change in self._changes if number not in self._excluded)
        return max(itertools.accumulate(counted, initial=0))

    def peak_bytes_over_current(self):
        """Return how many more bytes were alive at the peak than are now, excluding nothing."""
        totals = list(itertools.accumulate((change for _, change in self._changes), initial=0))
        return max(totals) - totals[-1]


def _storages(tree):
    """Return the storage and the element size of each tensor in `tree` that takes memory."""
    with torch._C.DisableTorchFunctionSubclass():
        tensors = [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and not leaf.is_meta]
        return [(tensor.untyped_storage(), tensor.element_size()) for tensor in tensors]
