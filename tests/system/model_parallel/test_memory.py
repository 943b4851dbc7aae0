"""Checks what context and tensor peers hold in memory, with the measurements of their benchmark."""

import importlib

import helpers
import pytest
import torch
import torch.nn.functional as F

import raytrainer as rt

WIDTH, LAYERS = 64, 2
VOCABULARY = 8 * WIDTH


@pytest.fixture
def runs(thread_workers, monkeypatch):
    monkeypatch.syspath_prepend(helpers.ROOT / "benchmarks")
    return importlib.import_module("contenders.model_parallel_runs")


def shifted_cross_entropy(model, batch):
    logits = model(batch["input_ids"]).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def test_the_peak_counts_each_live_storage_once(runs):
    earlier = torch.zeros(1000)
    with runs.TensorMemory() as memory:
        state = torch.zeros(300)
        first = earlier[:100] + 1
        second = first.view(10, 10).add_(1) * 2
        del first, second
        torch.zeros(150), torch.empty(1000, device="meta")
    memory.exclude([state])
    assert (memory.peak_bytes(), memory.most_elements) == (2 * 100 * 4, 300)
    assert memory.peak_bytes_over_current() == 2 * 100 * 4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_four_context_peers_take_four_times_the_length_in_similar_memory(runs, checkpointing):
    """At shorter lengths, fixed costs count more: a block of the mask, and a gradient bucket."""
    length = 1024 if checkpointing else 256
    alone, split = (
        runs.largest_peaks(WIDTH, LAYERS, length, peers, grad_checkpointing=checkpointing)
        for peers in (1, 4)
    )
    for name, alone_bytes in alone.items():
        assert 0.9 < split[name] / alone_bytes <= 1.5, name


@pytest.mark.parametrize("step", [rt.transformers_step, shifted_cross_entropy])
def test_no_context_peer_creates_the_whole_logits_or_mask(runs, step):
    """This covers training and validation. One worker alone shows that they would be noticed."""
    length = 512
    smallest_whole = (length - 1) * min(VOCABULARY, length)  # The shift drops a token.
    (alone,) = runs.measure_activations(WIDTH, 1, length, 1, step=step)
    peers = runs.measure_activations(WIDTH, 1, length, 4, step=step)
    assert max(peer["most_elements"] for peer in peers) < smallest_whole <= alone["most_elements"]


def test_each_of_two_tensor_peers_holds_half_of_the_weights(runs):
    shares = runs.measure_weight_shares(WIDTH, LAYERS, 2)
    assert 0.5 <= min(shares) <= max(shares) <= 0.55
