"""Blocks that use their weights in ways that autocast casts, and in ways that it does not."""

import pickle

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        return inputs + self.compute(self.norm(inputs)).tanh()

    def compute(self, inputs):
        return self.linear(inputs)


class Transposed(Linear):
    def compute(self, inputs):
        return inputs.to(self.linear.weight.dtype) @ self.linear.weight.T


class Addmm(Linear):
    """Multiplies as GPT-2's layers do."""

    def compute(self, inputs):
        return torch.addmm(self.linear.bias, inputs, self.linear.weight)


class Experts(Linear):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / 4)

    def compute(self, inputs):
        return F.linear(inputs, self.experts[0]) * F.linear(inputs, weight=self.experts[1])


class Convolution(Linear):
    def __init__(self):
        super().__init__()
        self.linear = nn.Conv1d(WIDTH, WIDTH, 1)

    def compute(self, inputs):
        return self.linear(inputs[..., None])[..., 0]


class Attention(Linear):
    def __init__(self):
        super().__init__()
        self.linear = nn.MultiheadAttention(WIDTH // 2, 2, batch_first=True)

    def compute(self, inputs):
        tokens = inputs.unflatten(1, (2, -1))
        return self.linear(tokens, tokens, tokens)[0].flatten(1)


class FullPrecisionRouter(Linear):
    def compute(self, inputs):
        with torch.autocast(inputs.device.type, enabled=False):
            return self.linear(inputs.float())


class Normalized(Linear):
    def compute(self, inputs):
        return F.linear(inputs, F.normalize(self.linear.weight)) + self.linear.bias


class Lookup(Linear):
    """Uses one weight both as a table and in a product."""

    def compute(self, inputs):
        return self.linear(inputs) + self.linear.weight[inputs.argmax(1)]


class Product(torch.autograd.Function):
    """Multiplies as a fused kernel's wrapper does, and returns a view."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        return inputs.mm(weight).view(inputs.shape)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        inputs, weight = ctx.saved_tensors
        return gradient.mm(weight.t()), inputs.t().mm(gradient)


class Fused(Experts):
    def forward(self, inputs):
        return Product.apply(Product.apply(inputs, self.experts[0]), self.linear.weight)


class Vectorized(Experts):
    """Reaches its weights from C++, and not through a Python function of torch."""

    def compute(self, inputs):
        products = torch.vmap(lambda expert: inputs @ expert)(self.experts)
        offset = torch.as_tensor(self.linear.bias, dtype=torch.float64).float()
        return products.sum(0) + torch.vmap(self.linear)(inputs) + offset


class Pickled(Linear):
    def compute(self, inputs):
        return pickle.loads(pickle.dumps(self.linear))(inputs).detach() + self.linear(inputs)


CAST = [Linear, Addmm, Convolution, Attention]
NOT_CAST = [
    Transposed,
    Experts,
    FullPrecisionRouter,
    Normalized,
    Lookup,
    Fused,
    Pickled,
]


def network(blocks, inputs, outputs):
    """Return a model that runs one block of each class in `blocks`."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), *(block() for block in blocks), nn.Linear(WIDTH, outputs)
    )
