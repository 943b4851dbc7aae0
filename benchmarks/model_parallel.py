"""Measure the step time of tensor parallelism, and the memory of context and tensor peers.

The model is a transformers Llama with grouped queries, an untied head, and a vocabulary of eight
times its width. The script exits with an error if a target is missed. With `--tiny`, fixed costs
dominate, so the times and the activations have no target.

- speed: two processes under torchrun, with one thread each. Turns of `tensor_parallel=2` alternate
  with turns of a hand-written loop, in which `parallelize_module` splits the same layers on Gloo.
  Both have the same weights, batches and fused AdamW, and take turns to go first. The first turn
  warms up, and is not counted. The last turn's losses must agree, and raytrainer must not be
  slower. It has its default settings, so its collectives go through shared memory.
- memory: the peak activations of one Ray worker, against the largest among four context peers on a
  sequence four times as long, which may be 1.5 times as much. Both figures count the live tensors'
  bytes in the first two steps, probes included. "Over the resting state" is their peak minus what
  is held between steps: weights, gradients and optimizer state. "Without the state" is the peak of
  all other tensors, which also shows a peak that comes before the optimizer has any state. Each of
  two tensor peers may hold 0.55 of the weights' bytes.

    python benchmarks/model_parallel.py --only speed
"""

import math
import sys
from statistics import median

import harness
import report

RUNS = "contenders.model_parallel_runs"
# A turn has at least 10 steps, since raytrainer probes the loss in its first 8.
SPEED_CASES = {
    "overhead dominates": {"width": 64, "layers": 4, "length": 32, "batch_size": 2, "steps": 30},
    "compute dominates": {"width": 512, "layers": 2, "length": 256, "batch_size": 2, "steps": 10},
}
TINY_SPEED_CASES = {"tiny": {"width": 32, "layers": 1, "length": 8, "batch_size": 2, "steps": 10}}
MEMORY_CASE = {"width": 256, "layers": 4, "length": 1024}
TINY_MEMORY_CASE = {"width": 32, "layers": 1, "length": 32}
CONTEXT_PEERS, TENSOR_PEERS = 4, 2
MAX_ACTIVATION_RATIO, MAX_WEIGHT_SHARE, LOSS_TOLERANCE = 1.5, 0.55, 1e-4


def report_speed(options):
    """Print both sides' step times and last losses, and return a message for each missed target."""
    rows, problems = [], []
    for name, case in (TINY_SPEED_CASES if options.tiny else SPEED_CASES).items():
        turns = 1 + options.repeats
        _, *found = harness.launch(f"{RUNS}:time_steps", torchrun=True, turns=turns, **case).records
        ours, theirs = ([turn["ms"][side] for turn in found] for side in ("raytrainer", "torch"))
        losses = [found[-1]["loss"][side] for side in ("raytrainer", "torch")]
        times = [report.spread(ours, 1), report.spread(theirs, 1), report.paired(ours, theirs)]
        rows.append([name, *times, "{:.5f} and {:.5f}".format(*losses)])
        if not math.isclose(*losses, rel_tol=LOSS_TOLERANCE):
            problems.append(f"{name}: the last losses differ")
        if not options.tiny and median(a / b for a, b in zip(ours, theirs, strict=True)) > 1:
            problems.append(f"{name}: raytrainer is slower than parallelize_module")
    columns = ["raytrainer, ms", "parallelize_module, ms", "raytrainer's over it", "last losses"]
    report.table(["step", *columns], rows)
    return problems


def report_memory(options):
    """Print the activations and the weights' share, and return a message for each missed target."""
    case = TINY_MEMORY_CASE if options.tiny else MEMORY_CASE
    peers = {"context_peers": CONTEXT_PEERS, "tensor_peers": TENSOR_PEERS}
    *peaks, weights = harness.launch(f"{RUNS}:record_memory", **case, **peers).records
    rows, problems = [], []
    for peak in peaks:
        name = f"{peak['name']}, grad_checkpointing={peak['checkpointing']}"
        ratio = peak["split"] / peak["alone"]
        megabytes = [f"{peak[side] / 1e6:.1f}" for side in ("alone", "split")]
        rows.append([name, *megabytes, f"{ratio:.2f}x"])
        if not options.tiny and ratio > MAX_ACTIVATION_RATIO:
            problems.append(f"{name}: a context peer needs over {MAX_ACTIVATION_RATIO}x the memory")
    alone = f"one worker, {case['length']:,} tokens"
    split = f"one of {CONTEXT_PEERS} context peers, {CONTEXT_PEERS * case['length']:,} tokens"
    report.table(["peak activations, MB", alone, split, "ratio"], rows)
    print(f"\nOne of {TENSOR_PEERS} tensor peers holds {weights['share']:.4f} of the weights.")
    if weights["share"] > MAX_WEIGHT_SHARE:
        problems.append(f"A tensor peer holds over {MAX_WEIGHT_SHARE} of the weights")
    return problems


PARTS = {"speed": report_speed, "memory": report_memory}


def main():
    """Run the chosen parts of the benchmark, and exit with the messages of any missed targets."""
    parser = report.parser(__doc__, only=PARTS, repeats=8)
    parser.add_argument("--tiny", action="store_true", help="only try it out, on tiny models")
    options = parser.parse_args()
    results = [PARTS[name](options) for name in report.chosen(PARTS, options.only)]
    sys.exit("\n".join(problem for problems in results for problem in problems) or None)


if __name__ == "__main__":
    main()
