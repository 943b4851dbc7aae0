"""How quickly `RayData` delivers rows, beside Ray's own `streaming_split`, and how soon it resumes.

Both sides execute the same pipeline over the same Parquet files: `read_parquet`, `map_batches` and
`filter`, in one case with `random_shuffle`. The same two actors consume both, turn each batch into
tensors and do nothing else, so no training hides a difference. `streaming_split` runs with its
defaults, which keep no order. The sides take turns, an epoch each, after one epoch to warm up.

A resume is timed from the call of `fit` to the end of its first step, in one process, for a run
that was stopped at nine tenths of an epoch. It includes starting the data's coordinator.
"""

import os
import time
from statistics import median
from typing import NamedTuple

import harness
import report


class Case(NamedTuple):
    rows: int
    batch_size: int
    shuffled: bool = False


CASES = {
    "large-batches": Case(3_000_000, 4096),
    "small-batches": Case(300_000, 128),
    "shuffled": Case(500_000, 1024, shuffled=True),
}
RESUMED_ROWS = (300_000, 3_000_000)
SIDES = ("raytrainer", "streaming_split")
TARGET = 0.9
_FILE_ROWS, _WIDTH, _RESUMED_BATCH = 100_000, 16, 10_000


def pipeline(rows, shuffled=False):
    """Return a dataset over so many rows, of which its filter keeps nine in ten."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    import ray.data
    from ray.data.expressions import col

    def stack(batch):
        inputs = np.stack([batch[f"x{n}"] for n in range(_WIDTH)], axis=1)
        return {"inputs": np.tanh(inputs), "label": batch["label"]}

    if not (folder := harness.folder() / f"rows-{rows}").exists():
        folder.mkdir()
        random = np.random.default_rng(0)
        for number in range(rows // _FILE_ROWS):
            columns = {f"x{n}": random.random(_FILE_ROWS, np.float32) for n in range(_WIDTH)}
            table = pa.table(columns | {"label": np.arange(_FILE_ROWS) % 10})
            pq.write_table(table, folder / f"{number:03d}.parquet", use_dictionary=False)
    # Else both sides would spend most of an epoch on starting eight processes that read footers.
    os.environ["RAY_DATA_PARQUET_FOOTER_NUM_ACTORS"] = "1"
    kept = ray.data.read_parquet(str(folder)).map_batches(stack).filter(expr=col("label") != 9)
    return kept.repartition(8).random_shuffle() if shuffled else kept


class Consumer:
    """One rank of both sides. Each method for an epoch returns the rows that it got."""

    def __init__(self, rank):
        self._rank, self._feed = rank, None

    def prepare(self, dataset, split, batch_size, handle=None):
        """Rank 0 starts raytrainer's coordinator, and returns the `handle` for the others."""
        import raytrainer as rt
        from raytrainer.data.factory import make_feed

        def on_first(start):
            nonlocal handle
            return (handle := handle or start())

        if self._feed is not None:
            self._feed.close()
        self._split, self._share = split, batch_size // harness.WORKERS
        self._feed = make_feed("train", rt.RayData(dataset, batch_size=batch_size), 0, True)
        self._feed.connect(self._rank, harness.WORKERS, on_first)
        return handle

    def raytrainer(self, epoch):
        from raytrainer.data.microbatch import BatchSplitter

        windows = self._feed.read(epoch, 0, BatchSplitter(self._rank, harness.WORKERS))
        return sum(len(piece.batch["label"]) for window in windows for piece in window.microbatches)

    def streaming_split(self, epoch):
        batches = self._split.iter_torch_batches(batch_size=self._share)
        return sum(len(batch["label"]) for batch in batches)


def deliver(cases, repeats):
    import ray

    with harness.local_ray():
        actor = ray.remote(num_cpus=0)(Consumer)
        consumers = [actor.remote(rank) for rank in range(harness.WORKERS)]
        for name in cases:
            rows, batch_size, shuffled = CASES[name]
            splits, handle = pipeline(rows, shuffled).streaming_split(harness.WORKERS), None
            for consumer, split in zip(consumers, splits, strict=True):
                dataset = pipeline(rows, shuffled)
                handle = ray.get(consumer.prepare.remote(dataset, split, batch_size, handle))
            for turn, side in enumerate(report.in_turn(SIDES, repeats + 1)):
                began = time.perf_counter()
                got = sum(ray.get([getattr(each, side).remote(turn) for each in consumers]))
                seconds = time.perf_counter() - began
                if got != rows * 9 // 10:
                    raise RuntimeError(f"{side} gave {got:,} of {rows * 9 // 10:,} rows")
                if turn >= len(SIDES):
                    harness.record(case=name, side=side, speed=got / seconds)


def resume(repeats):
    import torch

    import raytrainer as rt

    class Stop(rt.Callback):
        def __init__(self, step):
            self.step, self.time = step, None

        def on_step_end(self, context):
            if context.step >= self.step:
                self.time = time.perf_counter()
                context.stop("far enough")

    learner = rt.Learner(
        model=lambda: torch.nn.Linear(_WIDTH, 10),
        step=lambda model, batch: torch.nn.functional.cross_entropy(
            model(batch["inputs"]), batch["label"]
        ),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
    )
    with harness.local_ray():
        for rows in RESUMED_ROWS:
            data = rt.RayData(pipeline(rows), batch_size=_RESUMED_BATCH)
            stop = Stop(int(0.9 * 0.9 * rows / _RESUMED_BATCH) - repeats)
            for turn in range(repeats + 1):
                began, quiet = time.perf_counter(), {"loggers": [], "progress": "none"}
                rt.Trainer(name=f"r{rows}", workers=0, callbacks=[stop], **quiet).fit(learner, data)
                if turn:
                    harness.record(rows=rows, seconds=stop.time - began)


def main():
    parser = report.parser(__doc__, only=[*CASES, "resume"], repeats=5)
    options = parser.parse_args()
    chosen = report.chosen([*CASES, "resume"], options.only)
    if cases := [name for name in chosen if name in CASES]:
        records = harness.launch("ray_data:deliver", cases=cases, repeats=options.repeats).records
        lines = []
        for name in cases:
            own = [each for each in records if each["case"] == name]
            ours, rays = ([each["speed"] for each in own if each["side"] == s] for s in SIDES)
            speeds = [f"{median(ours):,.0f}", f"{median(rays):,.0f}", report.paired(ours, rays)]
            lines.append([name, CASES[name].batch_size, *speeds, f"at least {TARGET:.2f}x"])
        sides = [f"{side}, rows a second" for side in SIDES]
        report.table(["case", "batch size", *sides, "ratio, epoch by epoch", "target"], lines)
    if "resume" in chosen:
        records = harness.launch("ray_data:resume", repeats=min(options.repeats, 3)).records
        times = [[each["seconds"] for each in records if each["rows"] == n] for n in RESUMED_ROWS]
        lines = [[f"{n:,}", report.spread(s)] for n, s in zip(RESUMED_ROWS, times, strict=True)]
        report.table(["rows", "seconds to the first step of a resume"], lines)


if __name__ == "__main__":
    main()
