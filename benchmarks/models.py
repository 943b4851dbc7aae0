"""Defines the benchmarks' models. None has dropout, so all contenders reach the same loss."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def mlp(*widths):
    """Return a ReLU network that flattens its input and has layers of the given widths."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn(batch_norm=False):
    """Return a two-stage convolutional classifier for 28x28 grayscale images."""

    def stage(in_channels, out_channels):
        norms = [nn.BatchNorm2d(out_channels)] if batch_norm else []
        return (
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            *norms,
            nn.ReLU(),
            nn.MaxPool2d(2),
        )

    return nn.Sequential(*stage(1, 32), *stage(32, 64), mlp(64 * 7 * 7, 128, 10))


class Block(nn.Module):
    """Applies causal self-attention and a feed-forward layer, each pre-norm with a residual."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        qkv = self.qkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv.unbind(), is_causal=True)
        hidden = hidden + self.output(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class Transformer(nn.Module):
    """Implements a GPT-2-style language model with tied input and output embeddings."""

    def __init__(self, *, context, width, layers, heads, vocabulary=256):
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(vocabulary, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        hidden = F.embedding(tokens, self.tokens) + self.positions
        return F.linear(self.norm(self.blocks(hidden)), self.tokens)


def loss_of(model, batch):
    """Return the model's mean cross-entropy on a batch of (inputs, targets)."""
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
