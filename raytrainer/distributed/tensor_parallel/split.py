"""Replaces the `forward` of a model's split layers while the tensor peers run a step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.context_parallel.split_tokens import SplitTokens
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.peer_collectives import PeerAxis, is_recomputing
from raytrainer.distributed.split_check import refuse_backward_hooks, refuse_forward_hooks
from raytrainer.distributed.tensor_parallel.dropout import PeerDropout
from raytrainer.distributed.tensor_parallel.layers import SplitLayer
from raytrainer.distributed.tensor_parallel.probe import LayerObserver, TensorProbe
from raytrainer.distributed.tensor_parallel.slices import WholeParameters
from raytrainer.errors import ConfigError
from raytrainer.utils.forwards import replacing_forwards

_NO_OP = contextlib.nullcontext()


class TensorSplit:
    """Computes a model's split layers from their slices, and has `TensorProbe` verify the result.

    The probe tests the first call of each module that contains split layers, unless it has seen
    that module run within another.
    """

    def __init__(self, model: nn.Module, layers: Sequence[SplitLayer], mesh: Mesh) -> None:
        self.probes_run, self._axis = 0, PeerAxis(mesh.tensor, mesh.peer_sync)
        self._whole_parameters = WholeParameters(self._axis)
        self._dropout = PeerDropout(model, layers, mesh.tensor)
        self._observer: LayerObserver | None = None  # Only a probe has one.
        self._depth, self._verified = 0, set[nn.Module]()
        self._seen = set[nn.Module]()  # The modules that the running probe has called.
        self._forwards = {layer.module: self._wrap_layer(layer) for layer in layers}
        members, sliced = set(self._forwards), {x.module for x in layers if x.splits_activations}
        # These modules may take or return only this peer's features.
        on_slices = [
            item
            for name, parent in model.named_modules()
            if not sliced.isdisjoint(parent.children())
            for item in islice(parent.named_modules(prefix=name), 1, None)
        ]

        def check_hooks() -> None:
            refuse_forward_hooks(on_slices, "tensor_parallel", "features")
            refuse_backward_hooks(model)

        self._check_hooks = torch.compiler.disable(check_hooks)
        for name, module in model.named_modules():
            if module not in members and not members.isdisjoint(module.modules()):
                self._forwards[module] = self._wrap_container(name, module)

    def applied(self, mesh: Mesh) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the layers are split."""
        return replacing_forwards(self._forwards)

    def run_step(self, step: Callable[[Any, Any], Any], model: Any, batch: Any) -> Any:
        """Call the step function, which gets any weight whole that it uses outside its layer."""
        with self._whole_parameters:
            output = step(model, batch)
        self._whole_parameters.check_unchanged()
        return output

    def recomputing(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a backward pass, which may repeat a use of a whole weight."""
        return self._whole_parameters if self._whole_parameters.was_needed else _NO_OP

    def _wrap_layer(self, layer: SplitLayer) -> Callable[..., Any]:
        """Return the function that takes the place of a split layer's `forward`."""
        original = layer.module.forward

        @functools.wraps(original)
        def forward(inputs: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            def run_own(inputs: torch.Tensor) -> Any:
                return original(inputs, *args, **kwargs)

            def run_split(inputs: torch.Tensor) -> torch.Tensor:
                return self._run_layer(layer, run_own, inputs)

            if isinstance(inputs, SplitTokens):
                if inputs.is_split:
                    return inputs.map_tokens(forward, *args, **kwargs)
                inputs = inputs.all_gather()
            if self._observer is not None:
                return self._observer.run(layer, inputs, run_own, run_split)
            return run_split(inputs)

        return torch.compiler.disable(forward)  # type: ignore[no-any-return]

    def _run_layer(self, layer: SplitLayer, forward: Any, inputs: torch.Tensor) -> torch.Tensor:
        """Compute a layer from this peer's slices."""
        if layer.splits_activations and not (self._depth or is_recomputing()):
            raise ConfigError(
                f"The step calls {layer.name} itself, whose style {layer.style!r} gives each "
                "worker other features. Call a module that contains it, or use the styles "
                '"colwise_gather_output" and "rowwise_split_input".'
            )
        self._whole_parameters.is_paused = True
        try:
            output = layer.run(forward, inputs, self._axis)
        finally:
            self._whole_parameters.is_paused = False
        self._dropout.after(layer, output.device)
        return output

    def _wrap_container(self, name: str, module: nn.Module) -> Callable[..., Any]:
        """Return a `forward` that probes the first call of a module that contains split layers."""
        original = module.forward
        verify = torch.compiler.disable(functools.partial(self._verify, name, module, original))

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._observer is not None:
                self._seen.update([] if self._observer.poisons else [module])
                return original(*args, **kwargs)
            mode, self._depth = self._whole_parameters, self._depth + 1
            try:
                if self._depth == 1:
                    self._check_hooks()
                if module not in self._verified:
                    verify(args, kwargs)
                mode.shows_slice_shapes = True
                return original(*args, **kwargs)
            finally:
                self._depth -= 1
                mode.shows_slice_shapes = self._depth > 0

        return forward

    def _verify(self, name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> None:
        """Raise a `ConfigError` unless this call of `module` gives the unsplit call's result."""
        self.probes_run, self._seen = self.probes_run + 1, {module}
        probe = TensorProbe(name or type(module).__name__, module, self._axis, self._observing)
        probe.check(forward, args, kwargs)
        self._verified |= self._seen

    @contextlib.contextmanager
    def _observing(self, observer: LayerObserver) -> Iterator[None]:
        """Let `observer` run the split layers within the block."""
        before, self._whole_parameters = self._whole_parameters, WholeParameters(self._axis)
        self._observer, self._whole_parameters.shows_slice_shapes = observer, observer.is_split
        try:
            with self._whole_parameters:
                yield
        finally:
            self._observer, self._whole_parameters = None, before
