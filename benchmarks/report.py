"""Builds the benchmarks' command lines, and prints their results as Markdown tables."""

import argparse
import math
from statistics import median


def parser(description, *, only=(), repeats=None):
    """Return an argument parser, with `--only` (choices: `only`) and `--repeats` if given."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if only:
        options.add_argument("--only", nargs="+", choices=list(only), default=[])
    if repeats:
        options.add_argument("--repeats", type=int, default=repeats, help="default: %(default)s")
    return options


def chosen(names, only):
    """Return the `names` that `--only` selects, or all of them if it mentions none."""
    return [name for name in names if name in only] or list(names)


def alternating_order(names, repeats):
    """Repeat `names` forwards and backwards alternately, so that machine drift favours none."""
    return [name for n in range(repeats) for name in (names[::-1] if n % 2 else names)]


def table(header, rows):
    """Print a Markdown table."""
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def spread(values, digits=2):
    """Format the median of `values`, with their range if there are several."""
    median_text = f"{median(values):,.{digits}f}"
    if len(values) == 1:
        return median_text
    return f"{median_text} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratio(values, others):
    """Format the ratio of the two medians, or return "" if `--only` left either side out."""
    return f"{median(values) / median(others):.2f}x" if values and others else ""


def paired(values, others):
    """Format the median of the pairwise ratios, with its 95% confidence interval.

    With fewer than nine pairs, the interval is the whole range.
    """
    ratios = sorted(value / other for value, other in zip(values, others, strict=True))
    count, outside = len(ratios), 0
    while 2 * sum(math.comb(count, k) for k in range(outside + 2)) <= 0.05 * 2**count:
        outside += 1
    return f"{median(ratios):.2f}x ({ratios[outside]:.2f} to {ratios[-1 - outside]:.2f})"


def print_comparison(label, seconds):
    """Print a table of each contender's times, and raytrainer's time relative to them."""
    raytrainer_seconds = seconds.get("raytrainer")
    rows = [
        [name, spread(times), paired(raytrainer_seconds, times) if raytrainer_seconds else ""]
        for name, times in seconds.items()
    ]
    table(["contender", f"{label}, s", "raytrainer's time over it"], rows)
