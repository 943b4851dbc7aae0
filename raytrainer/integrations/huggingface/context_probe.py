"""Tests that a transformers decoder computes the same when its sequence is split.

No test holds the whole sequence's attention or activations for a backward pass. Only forward passes
are compared, since `peer_collectives` gives every right forward pass the right gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from raytrainer.distributed.peer_collectives import PeerAxis
from raytrainer.distributed.split_check import failing_as, probing, rows_differ, tolerance_for
from raytrainer.errors import ConfigError
from raytrainer.integrations.huggingface.context_call import DecoderCall
from raytrainer.utils.pytree import leaves

_SHORT_LENGTH = 48
_COMPARED_TOKENS = 256
_LONG_LENGTH = 16384  # Without attention, and without a graph, so many tokens cost little memory.
_REMEDY = "Use context_parallel=1, and save memory with grad_checkpointing or tensor_parallel."


def check_split_call(call: DecoderCall, axis: PeerAxis) -> None:
    """Raise a `ConfigError` on all peers unless splitting the sequence leaves `call` unchanged."""
    refusal = f"context_parallel cannot split the sequences of {type(call.decoder).__name__}"
    short = _with_left_padding(call.shortened(_SHORT_LENGTH))
    long = call.shortened(max(_LONG_LENGTH, 2 * call.inputs.shape[1] // axis.size))
    tests: dict[str, Callable[[], bool]] = {
        "it relates tokens other than through transformers' attention interface, as recurrent and "
        "convolutional layers do": lambda: _mixes_tokens(short, axis),
        "its attention then computes something else": lambda: _differs(short, axis, False),
        "it treats a token by its index in the input, and not by its position_ids": (
            lambda: _differs(long, axis, True)
        ),
    }
    with probing(call.decoder, call.inputs.device):
        short.run_unsplit(axis)  # An error here is not the split's.
    for reason, fails in tests.items():
        with failing_as(f"{refusal}: it runs only on whole sequences. {_REMEDY}"):
            has_failed = fails()
        if axis.sync.sync_intent("the verdict", has_failed):
            raise ConfigError(f"{refusal}: {reason}. {_REMEDY}")


def _mixes_tokens(call: DecoderCall, axis: PeerAxis) -> bool:
    """Return whether a token affects others when attention is taken out.

    The middle token's embedding is NaN, which shows through any weight, even one that is still 0.
    Dropout cannot hide that, so the decoder stays in training mode.
    """
    arguments, middle = dict(call.arguments), call.inputs.shape[1] // 2
    arguments.pop("attention_mask", None)
    with probing(call.decoder, call.inputs.device, in_eval_mode=False):
        if (ids := arguments.pop("input_ids", None)) is not None:
            arguments["inputs_embeds"] = call.decoder.get_input_embeddings()(ids)  # type: ignore[operator]
        poisoned = arguments["inputs_embeds"] = arguments["inputs_embeds"].clone()
        poisoned[:, middle] = torch.nan
        output = replace(call, arguments=arguments).run_unsplit(axis, is_tokenwise=True)
    hidden = _hidden_states(output)
    return int(hidden.isnan().any(-1).sum()) > 1


def _differs(call: DecoderCall, axis: PeerAxis, is_tokenwise: bool) -> bool:
    """Return whether the hidden states of the real tokens differ between split and unsplit."""
    sample = slice(None, None, max(call.inputs.shape[1] // _COMPARED_TOKENS, 1) | 1)
    with probing(call.decoder, call.inputs.device):
        expected, actual = (
            _hidden_states(run(axis, is_tokenwise=is_tokenwise))[:, sample].detach().clone()
            for run in (call.run_unsplit, call.run_split)
        )
    if (mask := call.arguments.get("attention_mask")) is not None:
        is_real = mask[:, sample] != 0
        actual, expected = actual[is_real], expected[is_real]
    return rows_differ(actual, expected, tolerance_for(call.decoder, expected.device))


def _with_left_padding(call: DecoderCall) -> DecoderCall:
    """Return `call` with its first token masked, if it has a mask, as a later batch may have."""
    if (mask := call.arguments.get("attention_mask")) is None:
        return call
    mask = torch.ones_like(mask)
    mask[:, : min(mask.shape[1] - 1, 1)] = 0
    return replace(call, arguments={**call.arguments, "attention_mask": mask})


def _hidden_states(output: Any) -> torch.Tensor:
    """Return the last layer's hidden states, which come first in a decoder's output."""
    return next(filter(torch.is_tensor, leaves(output)))  # type: ignore[no-any-return]
