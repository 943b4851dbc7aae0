"""Measure how fast `RayData` delivers rows, against Ray's `streaming_split`, and its resume time.

Both sides execute the same pipeline over the same Parquet files: `read_parquet`, `map_batches` and
`filter`, in one case with `random_shuffle`. The same two actors consume both, turn each batch into
tensors and do nothing else, so no training hides a difference. `streaming_split` runs with its
defaults, which keep no order. The sides alternate by epoch, after one epoch to warm up.

A resume is timed from the call of `fit` to the end of its first step, in one process, for a run
that was stopped at nine tenths of an epoch. The time includes starting the data coordinator.

    python benchmarks/ray_data.py --only large-batches resume
"""

import os
import time
from statistics import median
from typing import NamedTuple

import harness
import report


class Case(NamedTuple):
    """Holds the size of a pipeline, its batch size and whether it shuffles."""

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
TARGET_RATIO = 0.9
_FILE_ROWS, _WIDTH, _RESUMED_BATCH = 100_000, 16, 10_000


def pipeline(rows, shuffled=False):
    """Return a dataset over `rows` rows of Parquet, of which its filter keeps nine in ten."""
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
    filtered = ray.data.read_parquet(str(folder)).map_batches(stack).filter(expr=col("label") != 9)
    return filtered.repartition(8).random_shuffle() if shuffled else filtered


class Consumer:
    """Acts as one rank, and reads epochs through either `RayData` or `streaming_split`."""

    def __init__(self, rank):
        self._rank, self._loader = rank, None

    def prepare(self, dataset, split, batch_size, handle=None):
        """Connect to both sources, and return the handle of raytrainer's data coordinator.

        Rank 0 starts the coordinator. The other ranks are given its `handle`.
        """
        import raytrainer as rt
        from raytrainer.data.factory import make_loader

        def start_once(start):
            nonlocal handle
            return (handle := handle or start())

        if self._loader is not None:
            self._loader.close()
        self._split, self._rank_batch_size = split, batch_size // harness.WORKERS
        self._loader = make_loader("train", rt.RayData(dataset, batch_size=batch_size), 0, True)
        self._loader.connect(self._rank, harness.WORKERS, start_once)
        return handle

    def raytrainer(self, epoch):
        """Read an epoch through `RayData`, and return the number of rows received."""
        from raytrainer.data.microbatch import BatchSplitter

        step_batches = self._loader.open(epoch, 0, BatchSplitter(self._rank, harness.WORKERS))
        return sum(
            len(microbatch.batch["label"])
            for step_batch in step_batches
            for microbatch in step_batch.microbatches
        )

    def streaming_split(self, epoch):
        """Read an epoch through `streaming_split`, and return the number of rows received."""
        batches = self._split.iter_torch_batches(batch_size=self._rank_batch_size)
        return sum(len(batch["label"]) for batch in batches)


def measure_throughput(cases, repeats):
    """Record both sides' rows per second in each epoch, for each of the named cases."""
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
            for turn, side in enumerate(report.alternating_order(SIDES, repeats + 1)):
                start = time.perf_counter()
                delivered = sum(
                    ray.get([getattr(consumer, side).remote(turn) for consumer in consumers])
                )
                seconds = time.perf_counter() - start
                if delivered != rows * 9 // 10:
                    raise RuntimeError(f"{side} gave {delivered:,} of {rows * 9 // 10:,} rows")
                if turn >= len(SIDES):
                    harness.record(case=name, side=side, speed=delivered / seconds)


def measure_resume(repeats):
    """Record the seconds from `fit` to the first step of a resume, for each data size."""
    import torch

    import raytrainer as rt

    class StopAtStep(rt.Callback):
        """Stops the run after any step from `step` on, and notes the time."""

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
            stop = StopAtStep(int(0.9 * 0.9 * rows / _RESUMED_BATCH) - repeats)
            for turn in range(repeats + 1):
                start, quiet = time.perf_counter(), {"loggers": [], "progress": "none"}
                rt.Trainer(name=f"r{rows}", workers=0, callbacks=[stop], **quiet).fit(learner, data)
                if turn:
                    harness.record(rows=rows, seconds=stop.time - start)


def main():
    """Run the chosen cases, and print the throughput and resume tables."""
    parser = report.parser(__doc__, only=[*CASES, "resume"], repeats=5)
    options = parser.parse_args()
    chosen = report.chosen([*CASES, "resume"], options.only)
    if cases := [name for name in chosen if name in CASES]:
        records = harness.launch(
            "ray_data:measure_throughput", cases=cases, repeats=options.repeats
        ).records
        lines = []
        for name in cases:
            case_records = [record for record in records if record["case"] == name]
            ours, theirs = (
                [record["speed"] for record in case_records if record["side"] == s] for s in SIDES
            )
            speeds = [f"{median(ours):,.0f}", f"{median(theirs):,.0f}", report.paired(ours, theirs)]
            lines.append([name, CASES[name].batch_size, *speeds, f"at least {TARGET_RATIO:.2f}x"])
        sides = [f"{side}, rows a second" for side in SIDES]
        report.table(["case", "batch size", *sides, "ratio, epoch by epoch", "target"], lines)
    if "resume" in chosen:
        records = harness.launch("ray_data:measure_resume", repeats=min(options.repeats, 3)).records
        times = [
            [record["seconds"] for record in records if record["rows"] == n] for n in RESUMED_ROWS
        ]
        lines = [[f"{n:,}", report.spread(s)] for n, s in zip(RESUMED_ROWS, times, strict=True)]
        report.table(["rows", "seconds to the first step of a resume"], lines)


if __name__ == "__main__":
    main()
