"""Several runs side by side: their best values, what sets them apart, and their curves."""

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

from raytrainer.cli.common import tell
from raytrainer.control.early_stopping import MODES, Monitor, Row, choose_mode
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.run import Run, folder_of, read_about
from raytrainer.text import columns, listed, number, one_line
from raytrainer.tracking.summary import metric_names
from raytrainer.ui.display import say
from raytrainer.utils import validation

_COLOURS = ("green", "cyan", "magenta", "yellow", "blue", "red")  # So many runs are drawn.
_VALUE_LENGTH = 40


@dataclass
class _ComparedRun:
    name: str
    status: str = "unreadable"
    about: dict[str, Any] = field(default_factory=dict)
    history: list[Row] = field(default_factory=list)
    best: Row = field(default_factory=dict)


class RunComparison:
    """A run that has no value yet comes last. If it is `lenient`, all may stay unranked."""

    def __init__(
        self, runs: Sequence[Run], metric: str | None, mode: str | None, *, lenient: bool = False
    ) -> None:
        validation.choice("--mode", mode, MODES)
        counts = Counter(run.name for run in runs)
        self._entries = [_read(run, by_path=counts[run.name] > 1) for run in runs]
        measured = [entry for entry in self._entries if metric_names(entry.history)]
        self.monitor = None
        with contextlib.suppress(*[ConfigError] * lenient):
            if not measured:
                raise ConfigError(f"No metric has been recorded by {listed(counts)}")
            self.monitor = monitor = _monitor(measured, metric, mode)
            for entry in measured:
                entry.best = next((entry.history[i] for i in monitor.best(entry.history)), {})
            self._entries.sort(key=lambda entry: (not entry.best, monitor.cost(entry.best)))

    def document(self) -> list[dict[str, Any]]:
        return [
            {
                "name": entry.name,
                "status": entry.status,
                "best": self._best(entry),
                "step": entry.best.get("step"),
                "params": entry.about.get("params", {}),
            }
            for entry in self._entries
        ]

    def print(self) -> None:
        from raytrainer.ui.curves import WHOLE, Curve, from_history
        from raytrainer.ui.plot import Scales
        from raytrainer.ui.widgets import print_chart

        lines, monitor = self._table(), self.monitor
        if monitor is not None:
            direction = "lowest" if monitor.mode == "min" else "highest"
            lines = [
                one_line(f"The {direction} {monitor.metric} of each, and its curve by step"),
                *lines,
                "",
            ]
        tell("\n".join(lines))
        if monitor is not None:
            pens = {str(place): (colour, str(place)) for place, colour in enumerate(_COLOURS, 1)}
            curves = [
                Curve(place, *from_history(entry.history, monitor.metric, WHOLE))
                for place, entry in zip(pens, self._entries, strict=False)
            ]
            best_on_top = [curve for curve in reversed(curves) if curve.x.size]
            print_chart(best_on_top, pens, Scales(log_ratio=10), beside=len(lines) + 1)

    def _best(self, entry: _ComparedRun) -> Any:
        return self.monitor and entry.best.get(self.monitor.metric)

    def _table(self) -> list[str]:
        """Settings that find no room beside their run go under it."""
        table = [["#", "NAME", "STATUS", "BEST", "STEP"]]
        for place, entry in enumerate(self._entries, 1):
            best = [number(self._best(entry)), f"{entry.best['step']:,}" if entry.best else "-"]
            table.append([str(place), one_line(entry.name), one_line(entry.status), *best])
        differing, width = _differing(self._entries), shutil.get_terminal_size((200, 24)).columns
        cells = ([name, *values] for name, values in differing.items())
        wide = columns([[*row, *more] for row, *more in zip(table, *cells, strict=True)], left=3)
        if not differing or max(map(len, wide)) <= width:
            return wide
        lines = columns(table, left=3)
        found = lines[:1]
        for index, line in enumerate(lines[1:]):
            text = "  ".join(f"{name}={values[index]}" for name, values in differing.items())
            found += [
                line,
                *textwrap.wrap(text, width, initial_indent="   ", subsequent_indent="   "),
            ]
        return found


def _read(run: Run, *, by_path: bool) -> _ComparedRun:
    name = str(folder_of(run)) if by_path else run.name
    try:
        return _ComparedRun(name, run.status, read_about(folder_of(run)), run.history)
    except CheckpointError:  # One damaged run must not hide the others.
        return _ComparedRun(name)


def _monitor(entries: Sequence[_ComparedRun], metric: str | None, mode: str | None) -> Monitor:
    names = [metric_names(entry.history) for entry in entries]
    if metric is None:
        metric = _common_metric(entries, names)
    elif not any(metric in own for own in names):
        known = ", ".join(dict.fromkeys(name for own in names for name in own))
        raise ConfigError(f"No run has the metric {metric!r}. They have: {known}")
    return Monitor(metric, mode or _mode(metric, entries))


def _common_metric(entries: Sequence[_ComparedRun], names: Sequence[list[str]]) -> str:
    """A run that has yet to validate is no reason to rank the others by another metric."""
    settings = (entry.about.get("settings", {}) for entry in entries)
    monitored, *others = dict.fromkeys(str(each.get("monitor", "valid/loss")) for each in settings)
    having = [monitored in own for own in names]
    late = (has or entry.status != "completed" for has, entry in zip(having, entries, strict=True))
    if not others and any(having) and all(late):
        return monitored
    if not (common := [name for name in names[0] if all(name in own for own in names)]):
        raise ConfigError("The runs have no metric in common")
    if others or (loss := next((name for name in common if name.endswith("/loss")), None)) is None:
        which = listed([monitored, *others])
        raise ConfigError(f"The runs monitor {which}: choose among {listed(common)} with --metric")
    if any(having):
        say(one_line(f"Not all runs have {monitored}, so they are ranked by {loss}"), sys.stderr)
    return loss


def _mode(metric: str, entries: Sequence[_ComparedRun]) -> str:
    settings = (entry.about.get("settings", {}) for entry in entries)
    modes = {each["mode"] for each in settings if "mode" in each and each["monitor"] == metric}
    if len(modes) == 1:
        return str(modes.pop())
    known = {k: v for e in entries for k, v in e.about.get("higher_is_better", {}).items()}
    try:
        if not modes:
            return choose_mode(metric, known)
    except ConfigError:
        pass
    raise ConfigError(f"Is a higher or a lower {metric!r} better? Give --mode max or --mode min")


def _differing(entries: Sequence[_ComparedRun]) -> dict[str, list[str]]:
    """Each run's value, by the setting's name. One that only repeats a param is left out."""
    found: dict[str, list[str]] = {}
    said: list[tuple[str, list[str]]] = []
    for kind in ("params", "settings"):
        tables = [dict(_flat(entry.about.get(kind, {}))) for entry in entries]
        for name in dict.fromkeys(name for table in tables for name in table):
            values = [json.dumps(table.get(name)) for table in tables]
            known = {value for value, entry in zip(values, entries, strict=True) if entry.about}
            gist = name.rpartition(".")[2], values
            if len(known) > 1 and (kind == "params" or gist not in said):
                said += [gist] * (kind == "params")
                title = f"{kind}.{name}" if one_line(name) in found else name
                found[one_line(title)] = _shown([table.get(name) for table in tables])
    return found


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _shown(values: Sequence[Any]) -> list[str]:
    """Short, unless that would hide a difference."""
    whole = ["-" if value is None else one_line(str(value)) for value in values]
    short = [
        f"{value:.3g}"
        if isinstance(value, float)
        else textwrap.shorten(text, _VALUE_LENGTH, placeholder="…")
        for value, text in zip(values, whole, strict=True)
    ]
    return short if len(set(short)) == len(set(whole)) else whole
