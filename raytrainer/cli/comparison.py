"""Compares runs: their best values, the settings in which they differ, and their curves."""

from __future__ import annotations

import contextlib
import json
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytrainer.cli.common import print_text
from raytrainer.control.early_stopping import MODES, Monitor, Row, choose_mode
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.run import Run, folder_of, read_run_metadata
from raytrainer.text import format_number, format_table, join_names, one_line
from raytrainer.tracking.summary import metric_names
from raytrainer.ui.display import print_line
from raytrainer.utils import validation

_COLOURS = ("green", "cyan", "magenta", "yellow", "blue", "red")  # One for each plotted run.
_MAX_VALUE_LENGTH = 40


@dataclass
class _ComparedRun:
    """Holds a run's name, status, metadata and metrics history, and its best row of metrics."""

    name: str
    status: str = "unreadable"
    metadata: dict[str, Any] = field(default_factory=dict)
    history: list[Row] = field(default_factory=list)
    best: Row = field(default_factory=dict)


class RunComparison:
    """Ranks runs by their best value of one metric.

    Runs without a value come last. If the metric or its mode ("min" or "max") is not given and
    cannot be inferred, the constructor raises `ConfigError` or, with `lenient`, leaves the runs
    unranked.
    """

    def __init__(
        self, runs: Sequence[Run], metric: str | None, mode: str | None, *, lenient: bool = False
    ) -> None:
        validation.check_choice("--mode", mode, MODES)
        counts = Counter(run.name for run in runs)
        self._entries = [_read_run(run, by_path=counts[run.name] > 1) for run in runs]
        measured = [entry for entry in self._entries if metric_names(entry.history)]
        self.monitor = None
        with contextlib.suppress(*[ConfigError] * lenient):
            if not measured:
                raise ConfigError(f"No metric has been recorded by {join_names(counts)}")
            self.monitor = monitor = _choose_monitor(measured, metric, mode)
            for entry in measured:
                entry.best = next((entry.history[i] for i in monitor.best(entry.history)), {})
            self._entries.sort(key=lambda entry: (not entry.best, monitor.cost(entry.best)))

    def to_json(self) -> list[dict[str, Any]]:
        """Return the ranking as JSON data, with the best run first."""
        return [
            {
                "name": entry.name,
                "status": entry.status,
                "best": self._best_value(entry),
                "step": entry.best.get("step"),
                "params": entry.metadata.get("params", {}),
            }
            for entry in self._entries
        ]

    def print(self) -> None:
        """Print the ranking as a table, and a chart of the best runs' curves."""
        from raytrainer.ui.curves import WHOLE_RUN, Curve, points_from_history
        from raytrainer.ui.plot import Scales
        from raytrainer.ui.widgets import print_chart

        lines, monitor = self._table_lines(), self.monitor
        if monitor is not None:
            direction = "lowest" if monitor.mode == "min" else "highest"
            lines = [
                one_line(f"The {direction} {monitor.metric} of each, and its curve by step"),
                *lines,
                "",
            ]
        print_text("\n".join(lines))
        if monitor is not None:
            pens = {str(place): (colour, str(place)) for place, colour in enumerate(_COLOURS, 1)}
            curves = [
                Curve(place, *points_from_history(entry.history, monitor.metric, WHOLE_RUN))
                for place, entry in zip(pens, self._entries, strict=False)
            ]
            best_on_top = [curve for curve in reversed(curves) if curve.x.size]
            print_chart(best_on_top, pens, Scales(log_ratio=10), other_lines=len(lines) + 1)

    def _best_value(self, entry: _ComparedRun) -> Any:
        """Return a run's best value of the metric that orders the runs, or None if it has none."""
        return self.monitor and entry.best.get(self.monitor.metric)

    def _table_lines(self) -> list[str]:
        """Format the ranked runs as a table, with the settings in which they differ.

        If the table is too wide for the terminal, each run's settings go below that run's line.
        """
        table = [["#", "NAME", "STATUS", "BEST", "STEP"]]
        for place, entry in enumerate(self._entries, 1):
            best = [
                format_number(self._best_value(entry)),
                f"{entry.best['step']:,}" if entry.best else "-",
            ]
            table.append([str(place), one_line(entry.name), one_line(entry.status), *best])
        differing = _differing_settings(self._entries)
        width = shutil.get_terminal_size((200, 24)).columns
        cells = ([name, *values] for name, values in differing.items())
        wide = format_table(
            [[*row, *more] for row, *more in zip(table, *cells, strict=True)], left=3
        )
        if not differing or max(map(len, wide)) <= width:
            return wide
        lines = format_table(table, left=3)
        stacked = lines[:1]
        for index, line in enumerate(lines[1:]):
            text = "  ".join(f"{name}={values[index]}" for name, values in differing.items())
            stacked += [
                line,
                *textwrap.wrap(text, width, initial_indent="   ", subsequent_indent="   "),
            ]
        return stacked


def _read_run(run: Run, *, by_path: bool) -> _ComparedRun:
    """Read a run for comparison. With `by_path` it is labelled by path instead of by name."""
    name = str(folder_of(run)) if by_path else run.name
    try:
        return _ComparedRun(name, run.status, read_run_metadata(folder_of(run)), run.history)
    except CheckpointError:  # One damaged run must not hide the others.
        return _ComparedRun(name)


def _choose_monitor(
    entries: Sequence[_ComparedRun], metric: str | None, mode: str | None
) -> Monitor:
    """Return the metric and mode to rank by, inferring whichever the user did not give."""
    names = [metric_names(entry.history) for entry in entries]
    if metric is None:
        metric = _default_metric(entries, names)
    elif not any(metric in run_names for run_names in names):
        known = ", ".join(dict.fromkeys(name for run_names in names for name in run_names))
        raise ConfigError(f"No run has the metric {metric!r}. They have: {known}")
    return Monitor(metric, mode or _infer_mode(metric, entries))


def _default_metric(entries: Sequence[_ComparedRun], names: Sequence[list[str]]) -> str:
    """Choose the metric to rank by: the runs' `monitor` setting, or else a loss that all logged.

    The monitored metric is chosen even if an unfinished run has not logged it yet.
    """
    settings = (entry.metadata.get("settings", {}) for entry in entries)
    monitored, *others = dict.fromkeys(
        str(config.get("monitor", "valid/loss")) for config in settings
    )
    has_monitored = [monitored in run_names for run_names in names]
    may_get_it = (
        has or entry.status != "completed"
        for has, entry in zip(has_monitored, entries, strict=True)
    )
    if not others and any(has_monitored) and all(may_get_it):
        return monitored
    if not (common := [name for name in names[0] if all(name in run_names for run_names in names)]):
        raise ConfigError("The runs have no metric in common")
    if others or (loss := next((name for name in common if name.endswith("/loss")), None)) is None:
        all_monitored = join_names([monitored, *others])
        raise ConfigError(
            f"The runs monitor {all_monitored}: choose among {join_names(common)} with --metric"
        )
    if any(has_monitored):
        print_line(
            one_line(f"Not all runs have {monitored}, so they are ranked by {loss}"), sys.stderr
        )
    return loss


def _infer_mode(metric: str, entries: Sequence[_ComparedRun]) -> str:
    """Return `"min"` or `"max"`: whether lower or higher values of `metric` are better.

    This is inferred from what the runs have stored. Raises `ConfigError` if it is unclear.
    """
    settings = (entry.metadata.get("settings", {}) for entry in entries)
    modes = {
        config["mode"] for config in settings if "mode" in config and config["monitor"] == metric
    }
    if len(modes) == 1:
        return str(modes.pop())
    known = {k: v for e in entries for k, v in e.metadata.get("higher_is_better", {}).items()}
    try:
        if not modes:
            return choose_mode(metric, known)
    except ConfigError:
        pass
    raise ConfigError(f"Is a higher or a lower {metric!r} better? Give --mode max or --mode min")


def _differing_settings(entries: Sequence[_ComparedRun]) -> dict[str, list[str]]:
    """Map each setting or hyperparameter in which the runs differ to every run's value, as text.

    A trainer setting is left out if one of the user's `params` has the same name and values.
    """
    differing: dict[str, list[str]] = {}
    seen_params: list[tuple[str, list[str]]] = []
    for section in ("params", "settings"):
        tables = [dict(_flatten(entry.metadata.get(section, {}))) for entry in entries]
        for name in dict.fromkeys(name for table in tables for name in table):
            values = [json.dumps(table.get(name)) for table in tables]
            known = {value for value, entry in zip(values, entries, strict=True) if entry.metadata}
            signature = name.rpartition(".")[2], values
            if len(known) > 1 and (section == "params" or signature not in seen_params):
                seen_params += [signature] * (section == "params")
                title = f"{section}.{name}" if one_line(name) in differing else name
                differing[one_line(title)] = _format_values([table.get(name) for table in tables])
    return differing


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts with their dotted names."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _format_values(values: Sequence[Any]) -> list[str]:
    """Format the runs' values of a setting briefly, or in full if that would hide a difference."""
    full = ["-" if value is None else one_line(str(value)) for value in values]
    short = [
        f"{value:.3g}"
        if isinstance(value, float)
        else textwrap.shorten(text, _MAX_VALUE_LENGTH, placeholder="…")
        for value, text in zip(values, full, strict=True)
    ]
    return short if len(set(short)) == len(set(full)) else full
