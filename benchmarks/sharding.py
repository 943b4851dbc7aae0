"""FSDP beside a hand-written `fully_shard` loop; its spare copies, its recovery and its memory.

step      A transformer under torchrun. In the same two processes, short turns of raytrainer
          alternate with turns of the hand-written loop on the same batches. Both must reach the
          same loss. After each turn each saves, and waits until that is written. The peer is
          `async_save`. Keeping its staging buffers is no option, since that needs a GPU.
spares    The same model on Ray: the share of 100 s in which the training waits for spare copies.
recovery  One of three workers kills itself. The time runs until the other two have ended a step.
memory    Four workers train an MLP with AdamW, save, and resume in new processes. A spare copy is
          made before each save. The figure is the highest peak RSS of any process of each kind.
"""

import harness
import report

SHAPE = {"context": 64, "width": 384, "layers": 8, "heads": 6}  # 14 million parameters.
MEMORY = [("ddp", 1), ("zero1", 1), ("main", 1), ("fsdp", 1), ("fsdp", 4)]


def step(options):
    rows = harness.launch(
        "contenders.sharding_runs:in_turns", torchrun=True, turns=options.turns
    ).records
    for what in ("step", "pause"):
        ms = {name: [row[what][name] * 1e3 for row in rows[1:]] for name in rows[0][what]}
        ratios = {
            n: [a / b for a, b in zip(ms["raytrainer"], t, strict=True)] for n, t in ms.items()
        }
        report.table(
            [what, "ms", "raytrainer's over it, turn by turn"],
            [[name, report.spread(t, 0), report.spread(ratios[name])] for name, t in ms.items()],
        )


def spares(options):
    (row,) = harness.launch("contenders.sharding_runs:with_spares").records
    share = f"{sum(row['copies']) / row['seconds']:.2%}"
    each = report.spread([seconds * 1e3 for seconds in row["copies"]], 0)
    report.table(["spare copies", "ms each", "share"], [[len(row["copies"]), each, share]])


def recovery(options):
    seconds = []
    for victim in range(3):
        died, stepped = harness.launch("contenders.sharding_runs:dying", victim=victim).records
        seconds.append(stepped["time"] - died["time"])
    report.table(["death to the next step, s"], [[report.spread(seconds)]])


def memory(options):
    rows = []
    for strategy, times in MEMORY:
        case = {"strategy": strategy, "times": times, "storage_path": options.storage_path}
        found = harness.launch("contenders.sharding_runs:peaks", **case).records
        rows.append([strategy, f"{0.4 * times:.1f}", *(f"{row['gb']:.2f}" for row in found)])
    columns = ["a fresh worker", "a resumed one", "any other process", "with result.model"]
    report.table(["peak GB", "weights", *columns], rows)


PARTS = {"step": step, "spares": spares, "recovery": recovery, "memory": memory}


def main():
    parser = report.parser(__doc__, only=PARTS)
    parser.add_argument("--turns", type=int, default=11, help="the first is not counted")
    parser.add_argument("--storage-path", default="runs", help="a URI; else a scratch folder")
    options = parser.parse_args()
    for name in report.chosen(PARTS, options.only):
        PARTS[name](options)


if __name__ == "__main__":
    main()
