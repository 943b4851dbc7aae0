"""Measure how long training pauses for a checkpoint, against a memory copy and `torch.save`.

The state is an MLP's weights and AdamW's two moments. Rank 0 times each method in turn, while
nothing is being written; `torch.save` is timed with its fsync. A copy into new memory is what
`clone` does. A copy into used memory has no page faults, but needs room for a second state all the
time.

    python benchmarks/checkpoint.py --megabytes 500
"""

import math
import os
import time
from functools import partial

import harness
import report

LAYERS = 10


def time_call(work):
    """Return the seconds that `work()` takes."""
    start = time.perf_counter()
    result = work()  # Keep the result, so that freeing it is not timed.
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def save_with_fsync(tensors):
    """Write the tensors with `torch.save`, and flush them to disk."""
    import torch

    with open(harness.folder() / "state.pt", "wb") as file:
        torch.save(tensors, file)
        file.flush()
        os.fsync(file.fileno())


def time_baselines(training):
    """Return the seconds of each baseline on the training's state, and its size in bytes."""
    moments = (value for state in training.optimizer.state.values() for value in state.values())
    tensors = [*training.model.state_dict().values(), *moments]
    used = [tensor.clone() for tensor in tensors]
    pairs = list(zip(used, tensors, strict=True))
    baselines = {
        "copy into new memory": time_call(lambda: [tensor.clone() for tensor in tensors]),
        "copy into used memory": time_call(
            lambda: [target.copy_(tensor) for target, tensor in pairs]
        ),
        "torch.save with fsync": time_call(lambda: save_with_fsync(tensors)),
    }
    (harness.folder() / "state.pt").unlink()
    return baselines, sum(tensor.nbytes for tensor in tensors)


def loop(training):
    """Train and save each epoch, and record the save's pause together with the baselines' times."""
    import raytrainer as rt

    folder = harness.folder() / "runs" / "pause"
    while not training.should_stop():
        training.train()
        pause = time_call(partial(training.save, force=True))
        if rt.context().rank == 0:
            while [saved.step for saved in rt.open_run(folder).checkpoints] != [training.step]:
                time.sleep(0.05)
            time.sleep(0.5)  # Pruning removes the old manifest first, and the other files later.
            baselines, size = time_baselines(training)
            harness.record(seconds={"raytrainer": pause, **baselines}, mb=size / 1e6)


def train(megabytes, workers, repeats):
    """Train an MLP with `megabytes` of state for `repeats` epochs, under the timing loop."""
    import models
    import training_data
    from contenders.with_raytrainer import learner
    from torch.utils.data import DataLoader

    import raytrainer as rt

    width = round(math.sqrt(megabytes * 1e6 / (3 * 4 * LAYERS)))
    trainer = rt.Trainer(
        name="pause",
        epochs=repeats,
        workers=workers,
        threads=1,
        loop=loop,
        checkpoints=rt.Checkpoints(keep=(rt.KeepLast(1),)),
    )
    model = partial(models.mlp, *[width] * (LAYERS + 1))
    trainer.fit(learner(model), DataLoader(training_data.vectors(8, width), 8))


def main():
    """Launch the training, and print the time of each method."""
    parser = report.parser(__doc__, repeats=5)
    parser.add_argument("--megabytes", type=float, default=500, help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=harness.WORKERS)
    rows = harness.launch("checkpoint:train", **vars(parser.parse_args())).records
    ms = {name: [row["seconds"][name] * 1e3 for row in rows] for name in rows[0]["seconds"]}
    report.table(
        [f"{rows[0]['mb']:.0f} MB of state", "ms", "raytrainer's pause over it"],
        [[name, report.spread(t, 0), report.ratio(ms["raytrainer"], t)] for name, t in ms.items()],
    )


if __name__ == "__main__":
    main()
