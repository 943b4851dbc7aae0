"""Counts what FSDP sends, holds and waits for on GPUs."""

import gc
import json

import gpus
import pytest
import torch
from gpus import learner, loader
from torch import nn

import raytrainer as rt

WIDTH, BLOCKS = 128, 32
PARAMETERS = BLOCKS * (WIDTH + 1) * WIDTH
MEASURED_STEP = 6  # No probe or check is due in it, and the ranks follow a recorded order.


class Block(nn.Linear):
    events = None  # The worker's list of collectives and forward passes, while a step is measured.

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, inputs):
        if Block.events is not None:
            Block.events.append(("forward", 0))
        return super().forward(inputs).tanh()


def deep_network():
    return nn.Sequential(*(Block() for _ in range(BLOCKS)))


def step(model, batch):
    return nn.functional.cross_entropy(model(batch[0].repeat(1, WIDTH // 16)), batch[1])


class Measure(rt.Callback):
    """Records rank 0's collectives, synchronizations and peak memory in one step."""

    def __init__(self, path):
        self.path = path

    def on_step_end(self, context):
        import fakecuda

        block = type(context.model[0])
        if context.step == MEASURED_STEP - 1:
            self.events = block.events = []
            fakecuda.before_collective.append(self.record)
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            self.waits = fakecuda.waits.total()
        elif context.step == MEASURED_STEP:
            fakecuda.before_collective.remove(self.record)
            block.events, waits = None, fakecuda.waits.total() - self.waits
            if context.rank == 0:
                peak = torch.cuda.max_memory_allocated()
                self.path.write_text(json.dumps([self.events, waits, peak]))

    def record(self, name, tensor):
        self.events.append((name, tensor.nbytes))


@pytest.fixture
def measure(trainer, tmp_path):
    """Return a function that trains, and gives what `Measure` has recorded."""

    def run(workers=2, strategy="fsdp", **options):
        path = tmp_path / "measured.json"
        trainer(workers=workers, strategy=strategy, callbacks=[Measure(path)]).fit(
            learner(model=deep_network, step=step, **options), loader(16 * MEASURED_STEP)
        )
        return json.loads(path.read_text())

    return run


def sent_bytes(events, collective):
    return sum(size for name, size in events if name == collective)


@gpus.simulated_only
def test_bf16_gathers_two_bytes_reduces_four_and_holds_no_more_than_fp32(measure):
    peaks = {}
    for workers in (2, 4):
        events, _, peaks["bf16", workers] = measure(workers, precision="bf16")
        peaks["fp32", workers] = measure(workers)[2]
        # Each parameter is gathered for the forward pass, and again for the backward pass.
        assert workers * sent_bytes(events, "allgather") == 2 * 2 * PARAMETERS
        assert sent_bytes(events, "reduce_scatter") == 4 * PARAMETERS
        assert peaks["bf16", workers] <= peaks["fp32", workers]
    print({key: round(peak / PARAMETERS, 2) for key, peak in peaks.items()})
    assert peaks["bf16", 4] < 0.6 * peaks["bf16", 2]


@gpus.simulated_only
def test_blocks_are_prefetched_and_offloading_adds_no_host_wait(measure):
    events, waits, _ = measure(micro_batch_size=4)
    offloaded_events, offloaded_waits, _ = measure(2, rt.FSDP(offload=True), micro_batch_size=4)
    assert offloaded_events == events
    assert offloaded_waits <= waits <= 2
    # Each block's forward pass begins when the next block's all-gather has been launched.
    names = [name for name, _ in events]
    assert names[: 2 * BLOCKS + 1] == ["allgather", *["allgather", "forward"] * BLOCKS]
