"""Defines the trainings that `model_parallel.py` measures, and their hand-written peer."""

import json
import tempfile
from functools import partial
from pathlib import Path

import harness
import torch
import torch.distributed as dist
import transformers as hf
from tensor_memory import TensorMemory
from torch.utils.data import DataLoader

import raytrainer as rt
from contenders.sharding_runs import timed

_QUIET = {"device": "cpu", "loggers": [], "progress": "none", "checkpoints": None}


def llama(width, layers):
    """Return a Llama with grouped queries and an untied head, in the proportions of a real one."""
    config = hf.LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=7 * width // 2,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        tie_word_embeddings=False,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config)


def token_loader(width, length, batches, batch_size=1):
    """Return a loader of random tokens for the `llama` of this width, which repeats each epoch."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(8 * width, (batches * batch_size, length), generator=generator)
    return DataLoader([{"input_ids": row, "labels": row} for row in rows], batch_size)


def adamw(model):
    """Return a fused AdamW, which spares torch's side a DTensor dispatch for each parameter.

    A fused kernel cannot mix DTensors with plain tensors, so the norms have a group of their own.
    """
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (1, 2)]
    return torch.optim.AdamW(groups, lr=3e-4, fused=True)


def learner(width, layers, step=rt.transformers_step, **options):
    """Return a `Learner` for the `llama` of this size."""
    return rt.Learner(model=partial(llama, width, layers), step=step, optimizer=adamw, **options)


class HandWrittenTensorParallel:
    """Trains the Llama with PyTorch's `parallelize_module`, split as raytrainer splits it."""

    def __init__(self, width, layers):
        from torch.distributed.tensor import Replicate, init_device_mesh
        from torch.distributed.tensor.parallel import (
            ColwiseParallel,
            RowwiseParallel,
            parallelize_module,
        )

        plan = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
            "model.layers.*.self_attn.o_proj": RowwiseParallel(),
            "model.layers.*.mlp.gate_proj": ColwiseParallel(),
            "model.layers.*.mlp.up_proj": ColwiseParallel(),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        }
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.model = parallelize_module(llama(width, layers), mesh, plan)
        self.optimizer = adamw(self.model)

    def train_turn(self, batches):
        """Take a step on each batch, and return the mean loss."""
        losses = []
        for batch in batches:
            loss = self.model(**batch, use_cache=False).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()


def time_steps(turns, steps, width, layers, length, batch_size):
    """Alternate raytrainer with the hand-written loop, and record each turn's times and losses."""
    batches = partial(token_loader, width, length, steps, batch_size)

    def loop(training):
        peer, peer_batches = HandWrittenTensorParallel(width, layers), batches()
        assert local_weight_bytes(peer.model) == local_weight_bytes(rt.context().model)
        sides = {"raytrainer": training.train, "torch": partial(peer.train_turn, peer_batches)}
        while not training.should_stop():
            results = {name: timed(work) for name, work in sides.items()}
            sides = dict(reversed(sides.items()))
            training.validate()  # This ends the epoch, and gives its loss.
            if dist.get_rank() == 0:
                losses = {"raytrainer": training.history[-1]["train/loss"]}
                harness.record(
                    ms={name: seconds / steps * 1e3 for name, (seconds, _) in results.items()},
                    loss=losses | {"torch": results["torch"][1]},
                )

    trainer = rt.Trainer(epochs=turns, tensor_parallel=harness.WORKERS, threads=1, loop=loop)
    trainer.fit(learner(width, layers), batches())


def local_weight_bytes(model):
    """Return the bytes of the storages in which this rank holds its part of the weights."""
    parts = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
    storages = {part.untyped_storage() for part in parts}
    return sum(storage.nbytes() for storage in storages)


class _MeasurePeaks(rt.Callback):
    """Reads the `peaks` so far from its `memory` after each step, when gradients are in place."""

    def on_step_end(self, context):
        self.memory.exclude([parameter.grad for parameter in context.model.parameters()])
        self.memory.exclude(list(context.optimizer.state.values()))
        self.peaks = {
            "over the resting state": self.memory.peak_bytes_over_current(),
            "without the state": self.memory.peak_bytes(),
        }


def measure_activations(width, layers, length, peers, **options):
    """Train for two steps and validate, with `peers` context peers. `options` go to the learner.

    Return each worker's `peaks` in training, and the `most_elements` of any of its tensors.
    """
    callback = _MeasurePeaks()

    def measure(training):
        with TensorMemory() as callback.memory:
            training.train()
            training.validate()
        assert "valid/loss" in training.history[-1]
        return {"peaks": callback.peaks, "most_elements": callback.memory.most_elements}

    loaders = token_loader(width, length, 2), token_loader(width, length, 1)
    settings = {"workers": peers, "context_parallel": peers, "callbacks": [callback]}
    return _from_each_worker(measure, settings, learner(width, layers, **options), *loaders)


def largest_peaks(width, layers, length, peers, **options):
    """Return the largest of each peak among `peers` context peers, each with `length` tokens."""
    workers = measure_activations(width, layers, peers * length, peers, **options)
    return {name: max(worker["peaks"][name] for worker in workers) for name in workers[0]["peaks"]}


def measure_weight_shares(width, layers, peers):
    """Return the share of the weights' bytes that each tensor peer holds after training."""
    whole_bytes = local_weight_bytes(llama(width, layers))

    def measure(training):
        training.train()
        return local_weight_bytes(rt.context().model) / whole_bytes

    settings = {"workers": peers, "tensor_parallel": peers}
    return _from_each_worker(measure, settings, learner(width, layers), token_loader(width, 16, 2))


def _from_each_worker(measure, settings, *fit_arguments):
    """Run `measure` as the loop of a one-epoch training, and return what it gives on each rank."""
    with tempfile.TemporaryDirectory() as folder:

        def loop(training):
            Path(folder, f"{rt.context().rank}.json").write_text(json.dumps(measure(training)))

        trainer = rt.Trainer(storage_path=folder, threads=1, loop=loop, **_QUIET, **settings)
        trainer.fit(*fit_arguments)
        paths = (Path(folder, f"{rank}.json") for rank in range(settings["workers"]))
        return [json.loads(path.read_text()) for path in paths]


def record_memory(width, layers, length, context_peers, tensor_peers):
    """Record the peak activations with and without checkpointing, and then the weights' share."""
    peaks = partial(largest_peaks, width, layers, length)
    with harness.local_ray(context_peers), rt.keep_workers():
        alone = {on: peaks(1, grad_checkpointing=on) for on in (False, True)}
        for on in alone:
            for name, split in peaks(context_peers, grad_checkpointing=on).items():
                harness.record(name=name, checkpointing=on, alone=alone[on][name], split=split)
        harness.record(share=max(measure_weight_shares(width, layers, tensor_peers)))
