"""`encode` in pieces, beside a plain loop that holds the whole batch's graph.

One step of a contrastive loss over a small transformer, in one process. Activation memory is the
most bytes that autograd held at once for backward passes, the weights aside. The gradients are
compared by the largest norm of a parameter's difference, over the whole gradient's norm.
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


class Held:
    """While it is entered, it follows the memory of the tensors that graphs have saved."""

    def __init__(self):
        self.peak, self._now, self._uses = 0, 0, Counter()
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._save, lambda box: box())

    def __enter__(self):
        self._hooks.__enter__()
        return self

    def __exit__(self, *error):
        self._hooks.__exit__(*error)

    def _save(self, tensor):
        plain = tensor.detach()

        def box():
            return plain

        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            storage = tensor.untyped_storage()
            self._count(key := (storage.data_ptr(), storage.nbytes()), 1)
            weakref.finalize(box, self._count, key, -1)
        return box

    def _count(self, key, change):
        before, self._uses[key] = self._uses[key], self._uses[key] + change
        self._now += key[1] * (bool(self._uses[key]) - bool(before))
        self.peak = max(self.peak, self._now)


class Encoder(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.layers = nn.Sequential(nn.Embedding(1000, width), nn.TransformerEncoder(layer, 2))
        self.log_scale = nn.Parameter(torch.tensor(2.0))


def encode(model, batch):
    return [F.normalize(model.layers(tokens).mean(1)) for tokens in batch]


def step(model, encoded):
    logits = encoded[0] @ encoded[1].T * model.log_scale.exp()
    return F.cross_entropy(logits, torch.arange(len(logits)))


class Keep(rt.Callback):
    def on_start(self, context):
        self.began = time.perf_counter()

    def on_step_end(self, context):
        self.seconds = time.perf_counter() - self.began
        self.gradients = [parameter.grad.clone() for parameter in context.model.parameters()]


def measure(batch_size, micro, length=32):
    """The peak bytes and the seconds, whole and in pieces, and the gap between the gradients."""
    torch.manual_seed(0)
    model, batch = Encoder(), torch.randint(1000, (2, batch_size, length))
    with Held() as whole:
        began = time.perf_counter()
        step(model, encode(model, batch)).backward()
        seconds = time.perf_counter() - began
    learner = rt.Learner(
        model=Encoder,
        encode=encode,
        step=step,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        micro_batch_size=micro,
    )
    quiet = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none", "checkpoints": None}
    with tempfile.TemporaryDirectory() as folder, Held() as pieces:
        trainer = rt.Trainer(storage_path=folder, callbacks=[kept := Keep()], **quiet)
        trainer.fit(learner, DataLoader(TensorDataset(*batch), batch_size))
    expected = [parameter.grad for parameter in model.parameters()]
    gap = max((a - b).norm() for a, b in zip(expected, kept.gradients, strict=True))
    norm = nn.utils.get_total_norm(expected)
    return (whole.peak, seconds), (pieces.peak, kept.seconds), float(gap / norm)


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--micro-batch-size", type=int, default=32)
    options = parser.parse_args()
    whole, pieces, gap = measure(options.batch_size, options.micro_batch_size)
    rows = [
        [name, f"{peak / 1e6:.0f}", f"{peak / whole[0]:.1%}", f"{seconds:.1f}"]
        for name, (peak, seconds) in (("the whole batch", whole), ("in pieces", pieces))
    ]
    report.table(["", "activations, MB", "share", "seconds"], rows)
    print(f"The gradients differ by {gap:.1e}")


if __name__ == "__main__":
    main()
