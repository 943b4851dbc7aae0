"""Implements the kernels behind `SyncBatchNorm`, which torch has only for CUDA."""

from fakecuda.kernels import aten


def _across(inputs):
    return [0, *range(2, inputs.ndim)]


def _spread(channels, inputs):
    return channels.view(-1, *[1] * (inputs.ndim - 2))


def stats(inputs, eps):
    variance = inputs.var(_across(inputs), correction=0)
    return inputs.mean(_across(inputs)), (variance + eps).rsqrt()


def gather_stats_with_counts(_, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def elemt(inputs, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    outputs = (inputs - _spread(mean, inputs)) * _spread(scale, inputs)
    return outputs if bias is None else outputs + _spread(bias, inputs)


def backward_reduce(slopes, inputs, mean, invstd, *_):
    plain = slopes.sum(_across(inputs))
    centred = (slopes * (inputs - _spread(mean, inputs))).sum(_across(inputs))
    return plain, centred, centred * invstd, plain.clone()


def backward_elemt(slopes, inputs, mean, invstd, weight, plain, centred, counts):
    total, scale = counts.sum(), invstd if weight is None else invstd * weight
    through_variance = (inputs - _spread(mean, inputs)) * _spread(centred * invstd**2, inputs)
    return (slopes - (_spread(plain, inputs) + through_variance) / total) * _spread(scale, inputs)


def install():
    for kernel in (stats, gather_stats_with_counts, elemt, backward_reduce, backward_elemt):
        aten.impl(f"batch_norm_{kernel.__name__}", kernel, "CUDA")
