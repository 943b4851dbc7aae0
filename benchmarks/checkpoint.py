"""How long training pauses for a checkpoint, beside one memory copy and `torch.save` with fsync.

The state is an MLP's weights and AdamW's two moments. Worker 0 times all in turn, each while
nothing is being written. A copy into new memory is what `clone` does; one into used memory has
no page faults, but needs room for a second state all the time.
"""

import math
import os
import time
from functools import partial

import harness
import report

LAYERS = 10


def seconds(work):
    began = time.perf_counter()
    kept = work()  # Freeing it is not part of the work.
    elapsed = time.perf_counter() - began
    del kept
    return elapsed


def save_with_fsync(tensors):
    import torch

    with open(harness.folder() / "state.pt", "wb") as file:
        torch.save(tensors, file)
        file.flush()
        os.fsync(file.fileno())


def time_the_others(training):
    moments = (value for state in training.optimizer.state.values() for value in state.values())
    tensors = [*training.model.state_dict().values(), *moments]
    used = [tensor.clone() for tensor in tensors]
    pairs = list(zip(used, tensors, strict=True))
    others = {
        "copy into new memory": seconds(lambda: [tensor.clone() for tensor in tensors]),
        "copy into used memory": seconds(lambda: [to.copy_(tensor) for to, tensor in pairs]),
        "torch.save with fsync": seconds(lambda: save_with_fsync(tensors)),
    }
    (harness.folder() / "state.pt").unlink()
    return others, sum(tensor.nbytes for tensor in tensors)


def loop(training):
    import raytrainer as rt

    folder = harness.folder() / "runs" / "pause"
    while not training.should_stop():
        training.train()
        pause = seconds(partial(training.save, force=True))
        if rt.context().rank == 0:
            while [each.step for each in rt.open_run(folder).checkpoints] != [training.step]:
                time.sleep(0.05)
            time.sleep(0.5)  # The one before loses its manifest first, and its other files next.
            others, size = time_the_others(training)
            harness.record(seconds={"raytrainer": pause, **others}, mb=size / 1e6)


def train(megabytes, workers, repeats):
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
