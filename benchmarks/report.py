"""The benchmarks' command lines and tables."""

import argparse
import math
from statistics import median


def parser(about, *, only=(), repeats=None):
    """`only` are the names that `--only` can choose from."""
    options = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if only:
        options.add_argument("--only", nargs="+", choices=list(only), default=[])
    if repeats:
        options.add_argument("--repeats", type=int, default=repeats, help="default: %(default)s")
    return options


def chosen(names, only):
    """Those of `names` that `--only` asks for, or all if it mentions none of them."""
    return [name for name in names if name in only] or list(names)


def in_turn(names, repeats):
    """There and back again, so that a machine that drifts favours nobody."""
    return [name for n in range(repeats) for name in (names[::-1] if n % 2 else names)]


def table(header, rows):
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def spread(values, digits=2):
    """The median, with the range if there is one."""
    middle = f"{median(values):,.{digits}f}"
    if len(values) == 1:
        return middle
    return f"{middle} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratio(values, others):
    """Of the medians. Blank if `--only` has left either side out."""
    return f"{median(values) / median(others):.2f}x" if values and others else ""


def paired(values, others):
    """The median of their ratios, with its 95% interval. Of fewer than nine, that is the range."""
    ratios = sorted(value / other for value, other in zip(values, others, strict=True))
    count, outside = len(ratios), 0
    while 2 * sum(math.comb(count, k) for k in range(outside + 2)) <= 0.05 * 2**count:
        outside += 1
    return f"{median(ratios):.2f}x ({ratios[outside]:.2f} to {ratios[-1 - outside]:.2f})"


def against_ours(what, seconds):
    """A table of each contender's times, and raytrainer's as a share of them."""
    ours = seconds.get("raytrainer")
    rows = [
        [name, spread(times), paired(ours, times) if ours else ""]
        for name, times in seconds.items()
    ]
    table(["contender", f"{what}, s", "raytrainer's time over it"], rows)
