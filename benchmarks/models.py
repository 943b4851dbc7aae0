"""The models that the benchmarks train. None has dropout, so all contenders can agree."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn(batch_norm=False):
    def stage(channels, more):
        norms = [nn.BatchNorm2d(more)] if batch_norm else []
        return nn.Conv2d(channels, more, 3, padding=1), *norms, nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*stage(1, 32), *stage(32, 64), mlp(64 * 7 * 7, 128, 10))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        parts = self.project(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*parts.unbind(), is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class Transformer(nn.Module):
    """GPT-2's shape, with its tied embedding."""

    def __init__(self, *, context, width, layers, heads, vocabulary=256):
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(vocabulary, width) * 0.02)
        self.places = nn.Parameter(torch.randn(context, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        hidden = F.embedding(tokens, self.tokens) + self.places
        return F.linear(self.norm(self.blocks(hidden)), self.tokens)


def loss_of(model, batch):
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
