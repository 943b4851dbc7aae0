"""Measure `encode` in microbatches (gradient caching), against a loop over the whole batch.

Both take one step of a contrastive loss over a small transformer, in one process. Activation memory
is the most bytes that autograd held at once for backward passes, excluding the weights. The
gradient difference is the largest norm of any parameter's difference, divided by the norm of the
whole gradient.

    python benchmarks/grad_cache.py --batch-size 1024 --micro-batch-size 32
"""

import tempfile
import time
import weakref
from collections import Counter

import report
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt


class ActivationMemory:
    """Tracks the peak bytes of the tensors that autograd saves, while used as a context manager."""

    def __init__(self):
        self.peak, self._current_bytes, self._references = 0, 0, Counter()
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._save, lambda box: box())

    def __enter__(self):
        self._hooks.__enter__()
        return self

    def __exit__(self, *error):
        self._hooks.__exit__(*error)

    def _save(self, tensor):
        """Count a saved tensor's storage until autograd drops the returned closure."""
        detached = tensor.detach()

        def box():
            return detached

        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            storage = tensor.untyped_storage()
            self._count(key := (storage.data_ptr(), storage.nbytes()), 1)
            weakref.finalize(box, self._count, key, -1)
        return box

    def _count(self, key, change):
        """Change a storage's reference count, and update the current and peak bytes."""
        before, self._references[key] = self._references[key], self._references[key] + change
        self._current_bytes += key[1] * (bool(self._references[key]) - bool(before))
        self.peak = max(self.peak, self._current_bytes)


class Encoder(nn.Module):
    """Holds a small transformer encoder and the learned temperature of a contrastive loss."""

    def __init__(self, width=128):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.layers = nn.Sequential(nn.Embedding(1000, width), nn.TransformerEncoder(layer, 2))
        self.log_scale = nn.Parameter(torch.tensor(2.0))


def encode(model, batch):
    """Return the normalized embeddings of both sides of a batch of token pairs."""
    return [F.normalize(model.layers(tokens).mean(1)) for tokens in batch]


def step(model, encoded):
    """Return the contrastive loss, in which the batch's other samples are the negatives."""
    logits = encoded[0] @ encoded[1].T * model.log_scale.exp()
    return F.cross_entropy(logits, torch.arange(len(logits)))


class RecordStep(rt.Callback):
    """Records the duration and the gradients of the run's only step."""

    def on_start(self, context):
        self.start = time.perf_counter()

    def on_step_end(self, context):
        self.seconds = time.perf_counter() - self.start
        self.gradients = [parameter.grad.clone() for parameter in context.model.parameters()]


def measure(batch_size, micro_batch_size, length=32):
    """Take one step on the whole batch and one in microbatches, and compare them.

    Returns (peak bytes, seconds) for each, and the relative difference of their gradients.
    """
    torch.manual_seed(0)
    model, batch = Encoder(), torch.randint(1000, (2, batch_size, length))
    with ActivationMemory() as whole:
        start = time.perf_counter()
        step(model, encode(model, batch)).backward()
        seconds = time.perf_counter() - start
    learner = rt.Learner(
        model=Encoder,
        encode=encode,
        step=step,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        micro_batch_size=micro_batch_size,
    )
    quiet = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none", "checkpoints": None}
    with tempfile.TemporaryDirectory() as folder, ActivationMemory() as microbatched:
        trainer = rt.Trainer(storage_path=folder, callbacks=[recorder := RecordStep()], **quiet)
        trainer.fit(learner, DataLoader(TensorDataset(*batch), batch_size))
    expected = [parameter.grad for parameter in model.parameters()]
    difference = max((a - b).norm() for a, b in zip(expected, recorder.gradients, strict=True))
    norm = nn.utils.get_total_norm(expected)
    return (whole.peak, seconds), (microbatched.peak, recorder.seconds), float(difference / norm)


def main():
    """Print the activation memory and time of both methods, and the gradient difference."""
    parser = report.parser(__doc__)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--micro-batch-size", type=int, default=32)
    options = parser.parse_args()
    whole, microbatched, difference = measure(options.batch_size, options.micro_batch_size)
    rows = [
        [name, f"{peak / 1e6:.0f}", f"{peak / whole[0]:.1%}", f"{seconds:.1f}"]
        for name, (peak, seconds) in (("the whole batch", whole), ("in microbatches", microbatched))
    ]
    report.table(["", "activations, MB", "share", "seconds"], rows)
    print(f"The gradients differ by {difference:.1e}")


if __name__ == "__main__":
    main()
