"""The legs of a check. Each one compares what the user's code does, and only then looks for why."""

from __future__ import annotations

import contextlib
import logging
import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from raytrainer.config import TrainerConfig, named_data
from raytrainer.control.pending_actions import Every
from raytrainer.data.factory import make_loader
from raytrainer.debug.check import hidden_state
from raytrainer.debug.check.report import Finding, Report
from raytrainer.debug.check.sandbox import CheckInputs, Sandbox, StopAt
from raytrainer.debug.check.split_invariance import check_cutting, draws_nothing, halved
from raytrainer.debug.check.step_trace import RunOutcome, StepTracer, parting
from raytrainer.distributed.factory import fsdp_of
from raytrainer.distributed.strategy import Strategy
from raytrainer.errors import ConfigError, RaytrainerError
from raytrainer.learner import Learner
from raytrainer.run import open_run
from raytrainer.runtime.ray import resources, worker_reuse
from raytrainer.runtime.torchrun import is_launched
from raytrainer.text import join_names
from raytrainer.utils import validation
from raytrainer.utils.device import choose_device
from raytrainer.utils.process_lock import TORCH_LOCK
from raytrainer.utils.seeding import preserve_rng_state

_UNSEEDED = (
    "Two runs of the same code differ, so {} could not be compared. Look for a generator without "
    "a seed, the clock, or GPU kernels that are not deterministic."
)
_PARTINGS = {
    "data": (
        "gets other samples",
        "Draw from torch's, NumPy's or random's global generator, which are seeded for each piece, "
        "and take the epoch from set_epoch",
    ),
    "step": ("gives another gradient for the same samples", hidden_state.REMEDY),
    "update": (
        "makes another update from the same gradient",
        "Give the callback, optimizer or scheduler a state_dict that holds all it remembers",
    ),
}


def check(settings: TrainerConfig, learner: Learner, train: Any, valid: Any, steps: int) -> Report:
    validation.check_integer("steps", steps)
    validation.check_instance("learner", learner, Learner, "an rt.Learner")
    data = named_data(train, valid)
    if is_launched():
        raise ConfigError("check starts workers of its own, so run it without a launcher")
    given, report = CheckInputs(settings, learner, data), Report()
    with contextlib.ExitStack() as stack:
        stack.enter_context(TORCH_LOCK.acquire())
        stack.enter_context(_without_warnings())
        stack.enter_context(preserve_rng_state(torch.device("cpu")))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrainer-check-"))
        with _reporting(report, "error"):
            legs = _Checks(bench := Sandbox(given, scratch), report, max(steps, 2))
            legs.rehearse()
        if not report.ok:
            return report
        if not legs.lockstep:  # Its step is meant to see other pieces.
            with _reporting(report, "cutting"):
                check_cutting(bench, report, steps, legs.batch_size)
        if not report.ok:  # So that the other legs find what else there is.
            bench.batch_scope = "local"
        with _reporting(report, "resume", "After a stop and a resume: "):
            legs.resume()
        with _reporting(report, "workers", "On two workers: "):
            legs.workers()
    said = " ".join(finding.message for finding in report.findings)
    report.notes += [warning for warning in bench.warnings if warning not in said]
    return report


class _Checks:
    def __init__(self, bench: Sandbox, report: Report, steps: int) -> None:
        self._bench, self._report, self._steps = bench, report, steps
        self._settings, self._learner = bench.given.settings, bench.given.learner
        self._validation = Every(steps=steps // 2)
        self.lockstep = self._learner.lockstep

    def rehearse(self) -> None:
        """An epoch of one step reaches every hook, the validation, the monitor and a save."""
        with contextlib.suppress(Exception):  # The run will say it.
            kinds = self._bench.survey_model()
            synced = any(issubclass(each, nn.SyncBatchNorm) for each in kinds)
            self.lockstep |= synced and self._learner.batch_scope == "local"
        with self._bench.fresh() as setup:
            self._bench.fit(setup, StopAt(2), most={"train": 1}, validate_every=Every(epochs=1))
        with self._bench.fresh() as setup:
            feed = make_loader("train", setup.data["train"], self._settings.seed, True)
            self._own_split = feed.is_presharded
            self.batch_size = feed.batch_size

    def resume(self) -> None:
        unbroken = self._unbroken
        if self._settings.checkpoints is None:
            self._report.notes.append("Nothing is saved, so no resume was compared.")
            return
        if self._compare_resume(*unbroken) and (self._settings.callbacks or self._settings.loop):
            short = {"train": 1}  # So that epochs end before the stop and after it.
            warnings = dict(self._bench.warnings)  # Those of such epochs would mislead.
            self._compare_resume(*self._traced(self._steps, most=short), most=short)
            self._bench.warnings = warnings

    def _compare_resume(
        self, unbroken: StepTracer, end: RunOutcome, most: Mapping[str, int] = {}
    ) -> bool:
        """Returns whether it ended alike."""
        stop, name = max(len(unbroken.steps) // 2, 1), f"broken-{len(most)}"
        before, _ = self._traced(stop, name=name, most=most)
        after, resumed = self._traced(self._steps, name=name, most=most)
        if not (differing := end.differences(resumed)):
            return True
        found = parting(unbroken.steps, before.steps | after.steps)
        if most and found and found[1] == "data":  # No real run cuts its passes short.
            return True
        if not self._repeats:
            self._report.notes.append(_UNSEEDED.format("a resume"))
            return False
        message = f"After a stop at step {stop} and a resume, the run ends with another"
        message += f" {join_names(differing)} than an unbroken one."
        if found:
            step, part = found
            parts = ("data",) if part == "data" else ("step", "update")
            gone = [
                p for k in parts for p in hidden_state.changed(after.opening[k], before.closing[k])
            ]
            lost = [path for path in before.changed(*parts) if path in gone]
            what, remedy = _PARTINGS[part]
            message += f" Step {step} {what}."
            message += f" No checkpoint holds {join_names(lost)}." if lost else ""
            message += f" {remedy}."
        self._report.findings.append(Finding("resume", message))
        return False

    def workers(self) -> None:
        settings, notes = self._settings, self._report.notes
        on_cluster = worker_reuse.on_cluster()
        on_gpu = choose_device(settings.device).type != "cpu" if not on_cluster else False
        if on_gpu and torch.cuda.device_count() < 2:
            notes.append("This machine has one device, so two workers were not tried.")
            return
        two, one = self._placed(2), self._placed(1) if on_cluster else 0
        if fsdp_of(settings.strategy) and not (self._own_split or self.lockstep):
            self._on(two)  # For its errors. The bits are compared without it.
        custom = isinstance(settings.strategy, Strategy) and not settings.strategy.shares_gradients
        if self._own_split or custom:
            self._on(two)
            what = "The strategy is your own" if custom else "The data decides its own split"
            notes.append(f"{what}, so two workers ran, but were not compared with one.")
        elif self.lockstep:
            self._compare_first_steps(one, two)
        elif differing := (end := self._on(one, same_bits=True)).differences(
            self._on(two, same_bits=True)
        ):
            # Workers may have other devices than this process.
            if not self._repeats or (
                one and not self._remembered and end.differences(self._on(one, same_bits=True))
            ):
                notes.append(_UNSEEDED.format("two workers and one"))
            else:
                self._blame_workers(
                    f"Two workers end with another {join_names(differing)} than one."
                )

    def _compare_first_steps(self, one: Any, two: Any) -> None:
        """A step with collectives sees all workers' pieces, so the pieces cannot be kept alike."""

        def first_step(workers: Any) -> tuple[float, float]:
            with self._bench.fresh() as setup:
                path = self._bench.fit(setup, StopAt(1), workers=workers).path
            row = open_run(path).steps().to_pylist()[0]
            return row["loss"], row["grad_norm"]

        alone, together = first_step(one), first_step(two)
        tolerance = 1e-3 if self._learner.precision == "fp32" else 0.05
        pairs = zip(alone, together, strict=True)
        if all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs):
            return
        if not draws_nothing(self._bench):
            text = "Under lockstep, random draws hide whether two workers equal one."
            self._report.notes.append(text)
            return
        message = (
            "The first step's loss and gradient norm are {:.5g} and {:.5g} on one worker, but "
            "{:.5g} and {:.5g} on two. Gather with torch.distributed.nn, whose collectives pass "
            "the gradient on, and return the mean that one worker would."
        )
        self._report.findings.append(Finding("workers", message.format(*alone, *together)))

    def _blame_workers(self, message: str) -> None:
        if self._remembered:
            message += (
                f" Each worker has its own {join_names(self._remembered)}. {hidden_state.REMEDY}."
            )
        elif self._bench.borrowed:
            message += (
                " The model has parts that are made when a module is imported, so each process "
                "has its own. Make them in the model's function."
            )
        else:
            message += (
                " Look for code that depends on context.rank or world_size, or that remembers "
                "what its own worker has seen."
            )
        self._report.findings.append(Finding("workers", message))

    @cached_property
    def _unbroken(self) -> tuple[StepTracer, RunOutcome]:
        return self._traced(self._steps)

    @cached_property
    def _repeats(self) -> bool:
        return not self._unbroken[1].differences(self._traced(self._steps)[1])

    @property
    def _remembered(self) -> list[str]:
        return self._unbroken[0].changed("data", "step")

    def _traced(self, steps: int, **changes: Any) -> tuple[StepTracer, RunOutcome]:
        with self._bench.fresh() as setup:
            trace = StepTracer(setup)
            changes["validate_every"] = self._validation
            result = self._bench.fit(trace.setup, trace, StopAt(steps), **changes)
            return trace, RunOutcome.of(result, setup)

    def _on(self, workers: Any, *, same_bits: bool = False) -> RunOutcome:
        """With `same_bits`, not even dropout or BatchNorm sets two worker counts apart."""
        changes = {"workers": workers, "validate_every": self._validation}
        with self._bench.fresh() as setup:
            if same_bits:
                setup.learner = halved(setup, self.batch_size)
                changes["deterministic"] = True
                changes |= {"strategy": "ddp"} if fsdp_of(self._settings.strategy) else {}
            return RunOutcome.of(self._bench.fit(setup, StopAt(self._steps), **changes), setup)

    def _placed(self, count: int) -> Any:
        own = self._settings.workers
        return replace(own, num_workers=count) if resources.is_scaling_config(own) else count


@contextlib.contextmanager
def _reporting(report: Report, kind: str, preface: str = "") -> Iterator[None]:
    try:
        yield
    except RaytrainerError as error:
        report.findings.append(Finding(kind, f"{preface}{error}"))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Every leg would log the same ones. The report has each once."""
    log, handler = logging.getLogger("raytrainer"), logging.NullHandler()
    with contextlib.ExitStack() as undo:
        undo.callback(log.removeHandler, handler)
        undo.callback(setattr, log, "propagate", log.propagate)
        log.addHandler(handler)
        log.propagate = False
        yield
