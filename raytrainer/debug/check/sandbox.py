"""Runs short fits in temporary storage, each on its own copies of the user's objects."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from raytrainer.config import TrainerConfig, make_fit_job
from raytrainer.introspection.code_snapshot import CodeSnapshot, collect_user_code
from raytrainer.launch import Launch
from raytrainer.learner import Learner
from raytrainer.model.build import build_model
from raytrainer.result import Result
from raytrainer.runtime.ray.job_pickling import make_copier
from raytrainer.train.context import Callback, Context

_VALIDATED_BATCHES = 3
_CODE_SETTINGS = ("strategy", "loop", "metrics", "early_stopping", "checkpoints", "callbacks")


class StopAt(Callback):
    """Stops a run at the end of a given step."""

    def __init__(self, step: int) -> None:
        self._step = step

    def on_step_end(self, context: Context) -> None:
        if context.step >= self._step:
            context.stop("checked")


@dataclass
class CheckInputs:
    """Holds the trainer's settings, the learner and the named data sets for `Trainer.check`."""

    settings: TrainerConfig
    learner: Learner
    data: dict[str, Any]

    @property
    def code(self) -> dict[str, Any]:
        """Return by name the trainer settings that may hold user code, such as `callbacks`.

        `Trainer.check` copies these settings for each of its runs, so that no run affects another.
        """
        return {name: getattr(self.settings, name) for name in _CODE_SETTINGS}


class Sandbox:
    """Runs the short fits of `Trainer.check`, isolated from each other and the user's objects."""

    def __init__(self, original: CheckInputs, storage: str) -> None:
        settings = TrainerConfig(
            **{f.name: getattr(original.settings, f.name) for f in fields(TrainerConfig)}
        )
        self.original = original
        self._settings = replace(
            settings,
            storage_path=storage,
            storage_filesystem=None,
            if_exists="resume",
            max_seconds=settings.max_seconds and 1e9,  # With no limit, only one epoch runs.
            workers=0,
            context_parallel=1,
            tensor_parallel=1,
            loggers=[],
            log_file=False,
            progress="none",
        )
        named = {"learner": original.learner, **original.code, **original.data}
        self._make_copies = make_copier(
            (original.learner, original.code), original.data, named, storage
        )
        self._run_count, self.batch_scope = 0, original.learner.batch_scope
        datasets = (getattr(value, "dataset", value) for value in original.data.values())
        steps = (phase.step for phase in original.learner.phases)
        # Imported code and its globals are not copied, so all runs share them.
        self._shared_objects = [
            *vars(original.learner).values(),
            *steps,
            settings.loop,
            *settings.callbacks,
            *datasets,
        ]
        self.warnings: dict[str, None] = {}  # An ordered set.
        # Tensors that every build of the model shares, with their initial values.
        self.shared_tensors: list[tuple[torch.Tensor, torch.Tensor]] = []

    def inspect_model(self) -> set[type]:
        """Build the model once, and return the types of its modules.

        This also finds the tensors that every build of the model shares, such as a global module's
        weights. Their values are saved, and restored after each run.
        """
        with self.fresh_inputs() as inputs:
            model = build_model(inputs.learner, self._settings.seed)
            modules = list(model.modules())
            module_types, tensors = set(map(type, modules)), [*model.parameters(), *model.buffers()]
            self._shared_objects += collect_user_code(modules)
            references = list(map(weakref.ref, tensors))
        del inputs, model, modules, tensors
        gc.collect()
        alive = (tensor for reference in references if (tensor := reference()) is not None)
        self.shared_tensors = [(tensor, tensor.detach().clone()) for tensor in alive]
        return module_types

    @contextlib.contextmanager
    def fresh_inputs(self) -> Iterator[CheckInputs]:
        """Yield new copies of the settings, learner and data, as a restarted script would make.

        Objects that are not copied, such as imported code and its globals, are restored on exit.
        """
        (learner, code), data = self._make_copies()
        learner = replace(learner, batch_scope=self.batch_scope)
        roots = {
            str(number): value
            for number, value in enumerate(collect_user_code(self._shared_objects))
        }
        before = CodeSnapshot(roots)
        try:
            yield CheckInputs(replace(self._settings, **code), learner, data)
        finally:
            before.restore(CodeSnapshot(roots), use_state_dict=False)
            for tensor, initial_value in self.shared_tensors:
                tensor.grad, tensor.data = None, initial_value.clone()

    def fit(
        self,
        inputs: CheckInputs,
        *callbacks: Callback,
        step_limits: Mapping[str, int] = {},
        **changes: Any,
    ) -> Result:
        """Run one short training run for `Trainer.check`, and return its `Result`.

        `inputs` has the trainer's settings, the learner and the data sets. `callbacks` are added to
        the user's own, and `changes` override the settings. `step_limits` maps a data set's name to
        the most steps in one of its epochs. Validation is always limited to a few batches. The
        run's warnings are added to `self.warnings`.
        """
        self._run_count += 1
        all_callbacks = [*inputs.settings.callbacks, *callbacks]
        settings = replace(
            inputs.settings, callbacks=all_callbacks, **{"name": str(self._run_count), **changes}
        )
        valid_sets = {k.removeprefix("valid/"): v for k, v in inputs.data.items() if "/" in k}
        job = make_fit_job(
            settings,
            inputs.learner,
            inputs.data["train"],
            valid_sets or inputs.data.get("valid"),
            None,
        )
        valid_limits = {name: _VALIDATED_BATCHES for name in job.data if name != "train"}
        with Launch(settings) as launch:
            result = launch.fit(replace(job, step_limits={**valid_limits, **step_limits}))
        self.warnings |= dict.fromkeys(result.warnings)
        return result
