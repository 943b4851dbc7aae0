"""Splits the sequences in a step's calls of transformers decoders over the context peers.

A decoder is the stack of layers inside a language model, such as `LlamaModel`. The head and the
loss around it are the model's own code, which gets the hidden states as `SplitTokens`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.context_parallel.split_tokens import SplitTokens
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.peer_collectives import PeerAxis
from raytrainer.distributed.split_check import refuse_backward_hooks, refuse_forward_hooks
from raytrainer.errors import ConfigError
from raytrainer.integrations.huggingface.context_attention import split_implementation
from raytrainer.integrations.huggingface.context_call import DecoderCall
from raytrainer.integrations.huggingface.context_probe import check_split_call
from raytrainer.utils.forwards import replacing_forwards


class ContextSplit:
    """Splits the calls of the decoders in `model` and in the `frozen` modules.

    The first call of each kind is probed, and so is each that is about twice as long as before.
    `compile_options` are the arguments with which to compile the decoders, or None not to.
    """

    def __init__(
        self,
        model: nn.Module,
        frozen: Iterable[nn.Module],
        compile_options: Mapping[str, Any] | None,
    ) -> None:
        if not (decoders := _find_decoders(model)):
            raise ConfigError(
                f"context_parallel splits transformers' causal language models, and "
                f"{type(model).__name__} contains none. The attention and the positions of another "
                "model cannot be split safely. Use context_parallel=1, and save memory with "
                "grad_checkpointing or tensor_parallel."
            )
        # Compiling the model does not reach a decoder, whose calls are split outside the graph.
        self._compiled: dict[nn.Module, Callable[..., Any]] = {
            decoder: torch.compile(decoder.forward, **compile_options)
            for decoder in decoders
            if compile_options is not None
        }
        decoders += (decoder for module in frozen for decoder in _find_decoders(module))
        self._decoders, self.probes_run = list(dict.fromkeys(decoders)), 0
        self._verified: dict[Any, int] = {}  # The bit length of each kind's longest sequence.
        self._model = model
        self._mesh: Mesh | None = None

    @contextlib.contextmanager
    def applied(self, mesh: Mesh) -> Iterator[None]:
        """Split the decoders' calls within the block, which must include their backward passes."""
        if mesh is not self._mesh:  # A new peer has probed nothing, and all must probe together.
            self._mesh, self._verified = mesh, {}
        axis = PeerAxis(mesh.context, mesh.peer_sync)
        decoders = self._decoders if axis.size > 1 else []
        with contextlib.ExitStack() as stack:
            # Compiled code must call a split output's `__torch_function__`, and not trace it.
            if dynamo := sys.modules.get("torch._dynamo"):
                opaque = dynamo.config.nontraceable_tensor_subclasses
                opaque.add(SplitTokens)
                stack.callback(opaque.discard, SplitTokens)
            for config in {id(decoder.config): decoder.config for decoder in decoders}.values():
                own = config._attn_implementation
                stack.callback(setattr, config, "_attn_implementation_internal", own)
                config._attn_implementation_internal = split_implementation(own)
            with replacing_forwards({decoder: self._wrap(decoder, axis) for decoder in decoders}):
                yield

    def _wrap(self, decoder: nn.Module, axis: PeerAxis) -> Callable[..., Any]:
        """Return the function that takes the place of a decoder's `forward`."""
        original = decoder.forward

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            names = list(inspect.signature(original).parameters) if args else []
            arguments = dict(zip(names, args, strict=False)) | kwargs
            cache = sys.modules["transformers"].Cache
            # Generation adds one token at a time to a cache, so every peer does all of it.
            if arguments.get("use_cache") or any(isinstance(v, cache) for v in arguments.values()):
                return original(*args, **kwargs)
            inside = islice(decoder.named_modules(), 1, None)
            refuse_forward_hooks(inside, "context_parallel", "tokens")
            refuse_backward_hooks(self._model)
            call = DecoderCall(decoder, original, arguments)
            self._verify(call, axis)
            return replace(call, forward=self._compiled.get(decoder, original)).run_split(axis)

        return torch.compiler.disable(forward)  # type: ignore[no-any-return]

    def _verify(self, call: DecoderCall, axis: PeerAxis) -> None:
        """Probe a call, unless one with the same arguments and a similar length has passed."""
        given = frozenset(name for name, value in call.arguments.items() if torch.is_tensor(value))
        kind, size = (call.decoder, given), call.inputs.shape[1].bit_length()
        if self._verified.get(kind, 0) < size:
            self.probes_run += 1
            check_split_call(call, axis)
            self._verified[kind] = size


def _find_decoders(root: nn.Module) -> list[Any]:
    """Return the innermost transformers models in `root` that read text from left to right."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return []

    def models_in(module: nn.Module) -> list[Any]:
        return [part for part in module.modules() if isinstance(part, library.PreTrainedModel)]

    def is_bidirectional(model: Any) -> bool:
        flags = [vars(part)["is_causal"] for part in model.modules() if "is_causal" in vars(part)]
        return model.config.is_encoder_decoder or not all(flags)

    return [
        model
        for model in models_in(root)
        if len(models_in(model)) == 1
        and model.main_input_name == "input_ids"
        and not is_bidirectional(model)
    ]
