"""Builds the benchmarks' data sets, with a given length and the same in every process."""

import gzip
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import TensorDataset


def vectors(count, width):
    """Return random vectors, labelled by a fixed linear map so that there is something to learn."""
    generator = torch.Generator().manual_seed(0)
    teacher = torch.randn(width, 10, generator=generator)
    inputs = torch.randn(count, width, generator=generator)
    return TensorDataset(inputs, (inputs @ teacher).argmax(1))


def fashion(count, folder):
    """Return `count` Fashion-MNIST training samples from `folder`, repeating them if needed."""

    def read(name, header, *shape):
        with gzip.open(Path(folder, name)) as file:
            file.seek(header)
            raw = bytearray(file.read(count * torch.Size(shape).numel()))
        rows = torch.frombuffer(raw, dtype=torch.uint8).view(-1, *shape)
        return rows[torch.arange(count) % len(rows)]

    images = read("train-images-idx3-ubyte.gz", 16, 1, 28, 28)
    return TensorDataset(images.float().div_(255), read("train-labels-idx1-ubyte.gz", 8).long())


def text(count, context):
    """Return random byte sequences of Python's help text, with the next bytes as targets."""
    raw = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    windows = raw.unfold(0, context + 1, 1)
    starts = torch.randint(len(windows), (count,), generator=torch.Generator().manual_seed(0))
    return TensorDataset(windows[starts, :-1].long(), windows[starts, 1:].long())


def padded_text(count, context):
    """Return the samples of `text`, with the targets past a random length set to be ignored."""
    inputs, targets = text(count, context).tensors
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(1, context + 1, (count, 1), generator=generator)
    return TensorDataset(inputs, targets.masked_fill(torch.arange(context) >= lengths, -100))
