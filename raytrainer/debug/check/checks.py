"""Implements `Trainer.check`, which compares short runs of the user's code that should agree.

Each comparison first tests the runs' results, and looks for a cause only if the results differ.

Hidden state is state in the user's objects that a checkpoint may lack. A lockstep step function is
one that runs collectives of its own. Presharded data is data that divides itself among the ranks.
"""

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
from raytrainer.debug.check.split_invariance import (
    check_split_invariance,
    is_first_step_deterministic,
    with_half_batches,
)
from raytrainer.debug.check.step_trace import RunOutcome, StepTracer, find_first_difference
from raytrainer.distributed.factory import fsdp_of
from raytrainer.distributed.strategy import Strategy
from raytrainer.errors import ConfigError, RaytrainerError
from raytrainer.learner import Learner
from raytrainer.run import open_run
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.runtime.ray import resources, worker_reuse
from raytrainer.runtime.torchrun import is_launched
from raytrainer.text import join_names
from raytrainer.utils import validation
from raytrainer.utils.device import choose_device
from raytrainer.utils.process_lock import TORCH_LOCK
from raytrainer.utils.seeding import preserve_rng_state

_NONDETERMINISTIC_NOTE = (
    "Two runs of the same code differ, so {} could not be compared. Look for a generator without "
    "a seed, the clock, or GPU kernels that are not deterministic."
)
# Maps each field of `TracedStep` to what a difference in it means, and how to fix it.
_SYMPTOMS_AND_FIXES = {
    "data": (
        "gets other samples",
        "Draw from torch's, NumPy's or random's global generator, which are seeded for each "
        "microbatch, and take the epoch from set_epoch",
    ),
    "step": ("gives another gradient for the same samples", hidden_state.REMEDY),
    "update": (
        "makes another update from the same gradient",
        "Give the callback, optimizer or scheduler a state_dict that holds all of its state",
    ),
}


def check(settings: TrainerConfig, learner: Learner, train: Any, valid: Any, steps: int) -> Report:
    """Test whether microbatching, a resume or a second worker changes the training results.

    Errors in the check's runs become findings in the returned report.
    """
    validation.check_integer("steps", steps)
    validation.check_instance("learner", learner, Learner, "an rt.Learner")
    data = named_data(train, valid)
    if is_launched():
        raise ConfigError("check starts workers of its own, so run it without a launcher")
    original, report = CheckInputs(settings, learner, data), Report()
    with contextlib.ExitStack() as stack:
        stack.enter_context(TORCH_LOCK.acquire())
        stack.enter_context(_without_warnings())
        stack.enter_context(preserve_rng_state(torch.device("cpu")))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrainer-check-"))
        with _reporting_errors(report, "error"):
            PeerLayout.of(settings).check_lockstep(learner.lockstep)
            checks = _Checks(sandbox := Sandbox(original, scratch), report, max(steps, 2))
            checks.dry_run()
        if not report.ok:
            return report
        if not checks.lockstep:  # A lockstep step is meant to see other ranks' microbatches.
            with _reporting_errors(report, "cutting"):
                check_split_invariance(sandbox, report, steps, checks.batch_size)
        if not report.ok:  # Avoid this problem, so that the other comparisons can find more.
            sandbox.batch_scope = "local"
        with _reporting_errors(report, "resume", "After a stop and a resume: "):
            checks.check_resume()
        with _reporting_errors(report, "workers", "On two workers: "):
            checks.check_workers()
    messages = " ".join(finding.message for finding in report.findings)
    report.notes += [warning for warning in sandbox.warnings if warning not in messages]
    return report


class _Checks:
    """Runs the tests of `Trainer.check`, and adds the problems that they find to a `Report`.

    The tests are a dry run, a resumed run against an uninterrupted one, and two workers against
    one.
    """

    def __init__(self, sandbox: Sandbox, report: Report, steps: int) -> None:
        self._sandbox, self._report, self._steps = sandbox, report, steps
        self._settings, self._learner = sandbox.original.settings, sandbox.original.learner
        self._validate_every = Every(steps=steps // 2)
        self.lockstep = self._learner.lockstep

    def dry_run(self) -> None:
        """Train for two one-step epochs, so that errors anywhere in the user's code show early.

        Such a run reaches every hook, validation, the monitored metric and a checkpoint save. This
        method also records the batch size, whether the data divides itself among the ranks, and
        whether the model's `SyncBatchNorm` makes the step function run collectives.
        """
        with contextlib.suppress(Exception):  # The run below reports any such error.
            module_types = self._sandbox.inspect_model()
            has_sync_batch_norm = any(
                issubclass(module_type, nn.SyncBatchNorm) for module_type in module_types
            )
            self.lockstep |= has_sync_batch_norm and self._learner.batch_scope == "local"
        with self._sandbox.fresh_inputs() as inputs:
            self._sandbox.fit(
                inputs, StopAt(2), step_limits={"train": 1}, validate_every=Every(epochs=1)
            )
        with self._sandbox.fresh_inputs() as inputs:
            loader = make_loader("train", inputs.data["train"], self._settings.seed, training=True)
            self._is_presharded = loader.is_presharded
            self.batch_size = loader.batch_size

    def check_resume(self) -> None:
        """Report a problem if a stopped and resumed run differs from an uninterrupted run."""
        uninterrupted = self._uninterrupted_run
        if self._settings.checkpoints is None:
            self._report.notes.append("Nothing is saved, so no resume was compared.")
            return
        if self._compare_resume(*uninterrupted) and (
            self._settings.callbacks or self._settings.loop
        ):
            short_epochs = {"train": 1}  # Epochs then end both before and after the stop.
            warnings = dict(self._sandbox.warnings)  # Warnings about such epochs would mislead.
            self._compare_resume(
                *self._run_traced(self._steps, step_limits=short_epochs), step_limits=short_epochs
            )
            self._sandbox.warnings = warnings

    def _compare_resume(
        self, uninterrupted: StepTracer, outcome: RunOutcome, step_limits: Mapping[str, int] = {}
    ) -> bool:
        """Stop a run halfway, resume it, and return whether it matches the uninterrupted run.

        A mismatch is added to the report, with the names of the attributes in the user's objects
        that the checkpoint did not restore.
        """
        stop_step, name = max(len(uninterrupted.steps) // 2, 1), f"broken-{len(step_limits)}"
        before, _ = self._run_traced(stop_step, name=name, step_limits=step_limits)
        after, resumed = self._run_traced(self._steps, name=name, step_limits=step_limits)
        if not (differing := outcome.differences(resumed)):
            return True
        difference = find_first_difference(uninterrupted.steps, before.steps | after.steps)
        # Short epochs may change the data on a resume, but no real run has them.
        if step_limits and difference and difference[1] == "data":
            return True
        if not self._is_repeatable:
            self._report.notes.append(_NONDETERMINISTIC_NOTE.format("a resume"))
            return False
        message = f"After a stop at step {stop_step} and a resume, the run ends with another"
        message += f" {join_names(differing)} than an uninterrupted one."
        if difference:
            step, part = difference
            parts = ("data",) if part == "data" else ("step", "update")
            not_restored = [
                path
                for key in parts
                for path in hidden_state.changed_paths(
                    after.initial_state[key], before.final_state[key]
                )
            ]
            lost = [path for path in before.changed_paths(*parts) if path in not_restored]
            symptom, remedy = _SYMPTOMS_AND_FIXES[part]
            message += f" Step {step} {symptom}."
            message += f" No checkpoint holds {join_names(lost)}." if lost else ""
            message += f" {remedy}."
        self._report.findings.append(Finding("resume", message))
        return False

    def check_workers(self) -> None:
        """Report a problem if a short run gives other results on two workers than on one.

        If the two runs cannot be compared, the report gets a note that says why.
        """
        settings, notes = self._settings, self._report.notes
        on_cluster = worker_reuse.on_cluster()
        on_gpu = choose_device(settings.device).type != "cpu" if not on_cluster else False
        if on_gpu and torch.cuda.device_count() < 2:
            notes.append("This machine has one device, so two workers were not tried.")
            return
        two_workers = self._workers_setting(2)
        one_worker = self._workers_setting(1) if on_cluster else 0
        if fsdp_of(settings.strategy) and not (self._is_presharded or self.lockstep):
            self._run_on(two_workers)  # This only finds errors. The comparison runs without FSDP.
        if (peers := PeerLayout.of(settings)).size > 1:
            self._try_peers(peers)
        has_custom_strategy = (
            isinstance(settings.strategy, Strategy) and not settings.strategy.shares_gradients
        )
        if self._is_presharded or has_custom_strategy:
            self._run_on(two_workers)
            cause = (
                "The strategy is your own"
                if has_custom_strategy
                else "The data decides its own split"
            )
            notes.append(f"{cause}, so two workers ran, but were not compared with one.")
        elif self.lockstep:
            self._compare_first_steps(one_worker, two_workers)
        elif differing := (outcome := self._run_on(one_worker, bitwise=True)).differences(
            self._run_on(two_workers, bitwise=True)
        ):
            # Workers may have other devices than this process.
            if not self._is_repeatable or (
                one_worker
                and not self._changed_hidden_state
                and outcome.differences(self._run_on(one_worker, bitwise=True))
            ):
                notes.append(_NONDETERMINISTIC_NOTE.format("two workers and one"))
            else:
                self._report_workers_differ(
                    f"Two workers end with another {join_names(differing)} than one."
                )

    def _try_peers(self, peers: PeerLayout) -> None:
        """Run split over two peers, which only finds errors. Larger layouts get a note instead."""
        if peers.size > 2:
            self._report.notes.append(f"The check ran unsplit, since {peers} needs more workers.")
            return
        settings = self._settings
        fsdp = fsdp_of(settings.strategy)
        changes: dict[str, Any] = {
            "workers": self._workers_setting(2),
            "context_parallel": settings.context_parallel,
            "tensor_parallel": settings.tensor_parallel,
            "strategy": replace(fsdp, replicas=1) if fsdp else settings.strategy,
            "validate_every": self._validate_every,
        }
        with self._sandbox.fresh_inputs() as inputs:
            self._sandbox.fit(inputs, StopAt(self._steps), **changes)

    def _compare_first_steps(self, one_worker: Any, two_workers: Any) -> None:
        """Report a problem if step 1 has another loss or gradient norm on two workers than on one.

        This is the test for a step function that runs collectives. Such a function sees all
        workers' microbatches, so whole runs cannot match bit for bit.
        """

        def first_step(workers: Any) -> tuple[float, float]:
            with self._sandbox.fresh_inputs() as inputs:
                path = self._sandbox.fit(inputs, StopAt(1), workers=workers).path
            row = open_run(path).steps().to_pylist()[0]
            return row["loss"], row["grad_norm"]

        alone, together = first_step(one_worker), first_step(two_workers)
        tolerance = 1e-3 if self._learner.precision == "fp32" else 0.05
        pairs = zip(alone, together, strict=True)
        if all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs):
            return
        if not is_first_step_deterministic(self._sandbox):
            text = "Under lockstep, random draws hide whether two workers equal one."
            self._report.notes.append(text)
            return
        message = (
            "The first step's loss and gradient norm are {:.5g} and {:.5g} on one worker, but "
            "{:.5g} and {:.5g} on two. Gather with torch.distributed.nn, whose collectives pass "
            "the gradient on, and return the mean that one worker would."
        )
        self._report.findings.append(Finding("workers", message.format(*alone, *together)))

    def _report_workers_differ(self, message: str) -> None:
        """Report that two workers gave another result than one, and name the most likely cause."""
        if self._changed_hidden_state:
            names = join_names(self._changed_hidden_state)
            message += f" Each worker has its own {names}. {hidden_state.REMEDY}."
        elif self._sandbox.shared_tensors:
            message += (
                " The model has parts that are made when a module is imported, so each process "
                "has its own. Make them in the model's function."
            )
        else:
            message += (
                " Look for code that depends on context.rank or world_size, or that keeps state "
                "about the data of its own worker."
            )
        self._report.findings.append(Finding("workers", message))

    @cached_property
    def _uninterrupted_run(self) -> tuple[StepTracer, RunOutcome]:
        """Return the per-step fingerprints and the final result of a run that is never stopped.

        The run is trained on first access.
        """
        return self._run_traced(self._steps)

    @cached_property
    def _is_repeatable(self) -> bool:
        """Return whether two identical runs end with the same weights and validation metrics."""
        _, first_outcome = self._uninterrupted_run
        _, second_outcome = self._run_traced(self._steps)
        return not first_outcome.differences(second_outcome)

    @property
    def _changed_hidden_state(self) -> list[str]:
        """Name the attributes of the loader, step functions and model that training changes.

        The names are dotted paths, such as `train.dataset.counter`. Weights are not included.
        """
        tracer, _ = self._uninterrupted_run
        return tracer.changed_paths("data", "step")

    def _run_traced(self, steps: int, **changes: Any) -> tuple[StepTracer, RunOutcome]:
        """Train up to step `steps` in this process, and fingerprint each step for comparison.

        Returns the `StepTracer` with those fingerprints, and the final weights and metrics.
        """
        with self._sandbox.fresh_inputs() as inputs:
            tracer = StepTracer(inputs)
            changes["validate_every"] = self._validate_every
            result = self._sandbox.fit(tracer.inputs, tracer, StopAt(steps), **changes)
            return tracer, RunOutcome.from_result(result, inputs)

    def _run_on(self, workers: Any, *, bitwise: bool = False) -> RunOutcome:
        """Train a short run with the given `workers` setting, and return its weights and metrics.

        With `bitwise`, the run is deterministic, so that not even dropout or BatchNorm depends on
        the worker count.
        """
        changes = {"workers": workers, "validate_every": self._validate_every}
        with self._sandbox.fresh_inputs() as inputs:
            if bitwise:
                inputs.learner = with_half_batches(inputs, self.batch_size)
                changes["deterministic"] = True
                changes |= {"strategy": "ddp"} if fsdp_of(self._settings.strategy) else {}
            return RunOutcome.from_result(
                self._sandbox.fit(inputs, StopAt(self._steps), **changes), inputs
            )

    def _workers_setting(self, count: int) -> Any:
        """Return the `workers` setting for `count` workers, keeping the user's `ScalingConfig`."""
        configured = self._settings.workers
        return (
            replace(configured, num_workers=count)
            if resources.is_scaling_config(configured)
            else count
        )


@contextlib.contextmanager
def _reporting_errors(report: Report, kind: str, preface: str = "") -> Iterator[None]:
    """Catch a `RaytrainerError` in the block, and add it to `report` as a problem of `kind`."""
    try:
        yield
    except RaytrainerError as error:
        report.findings.append(Finding(kind, f"{preface}{error}"))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Keep raytrainer's log messages from reaching the user's root handlers or stderr in the block.

    All the short runs of `Trainer.check` would log the same warnings, and its `Report` lists each
    warning once.
    """
    log, handler = logging.getLogger("raytrainer"), logging.NullHandler()
    with contextlib.ExitStack() as undo:
        undo.callback(log.removeHandler, handler)
        undo.callback(setattr, log, "propagate", log.propagate)
        log.addHandler(handler)
        log.propagate = False
        yield
