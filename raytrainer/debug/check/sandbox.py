"""Short runs in scratch storage, each on its own copies of the user's objects."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from raytrainer.config import TrainerConfig, fit_job
from raytrainer.introspection.code_snapshot import CodeSnapshot, collect_user_code
from raytrainer.launch import Launch
from raytrainer.learner import Learner
from raytrainer.model.build import build_model
from raytrainer.result import Result
from raytrainer.runtime.ray.job_pickling import copier
from raytrainer.train.context import Callback, Context

_VALIDATED_BATCHES = 3
_CODE = ("strategy", "loop", "metrics", "early_stopping", "checkpoints", "callbacks")


class StopAt(Callback):
    def __init__(self, step: int) -> None:
        self._step = step

    def on_step_end(self, context: Context) -> None:
        if context.step >= self._step:
            context.stop("checked")


@dataclass
class CheckInputs:
    settings: TrainerConfig
    learner: Learner
    data: dict[str, Any]

    @property
    def code(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in _CODE}


class Sandbox:
    def __init__(self, given: CheckInputs, storage: str) -> None:
        settings = TrainerConfig(
            **{f.name: getattr(given.settings, f.name) for f in fields(TrainerConfig)}
        )
        self.given = given
        self._settings = replace(
            settings,
            storage_path=storage,
            storage_filesystem=None,
            if_exists="resume",
            max_seconds=settings.max_seconds and 1e9,  # Without it, there would be one epoch.
            workers=0,
            loggers=[],
            log_file=False,
            progress="none",
        )
        named = {"learner": given.learner, **given.code, **given.data}
        self._copies = copier((given.learner, given.code), given.data, named, storage)
        self._runs, self.batch_scope = 0, given.learner.batch_scope
        datasets = (getattr(each, "dataset", each) for each in given.data.values())
        steps = (phase.step for phase in given.learner.phases)
        # What is imported is not copied, and nor are its globals.
        self.shared = [
            *vars(given.learner).values(),
            *steps,
            settings.loop,
            *settings.callbacks,
            *datasets,
        ]
        self.warnings: dict[str, None] = {}
        self.borrowed: list[tuple[torch.Tensor, torch.Tensor]] = []

    def survey_model(self) -> set[type]:
        """Returns its kinds of module. What outlives a model is the user's own, and is put back."""
        with self.fresh() as setup:
            model = build_model(setup.learner, self._settings.seed)
            modules = list(model.modules())
            kinds, tensors = set(map(type, modules)), [*model.parameters(), *model.buffers()]
            self.shared += collect_user_code(modules)
            watched = list(map(weakref.ref, tensors))
        del setup, model, modules, tensors
        gc.collect()
        alive = (each for reference in watched if (each := reference()) is not None)
        self.borrowed = [(each, each.detach().clone()) for each in alive]
        return kinds

    @contextlib.contextmanager
    def fresh(self) -> Iterator[CheckInputs]:
        """As a restarted script would have it. What the copies share is put back afterwards."""
        (learner, code), data = self._copies()
        learner = replace(learner, batch_scope=self.batch_scope)
        roots = {str(number): each for number, each in enumerate(collect_user_code(self.shared))}
        before = CodeSnapshot(roots)
        try:
            yield CheckInputs(replace(self._settings, **code), learner, data)
        finally:
            before.restore(CodeSnapshot(roots), use_state_dict=False)
            for tensor, kept in self.borrowed:
                tensor.grad, tensor.data = None, kept.clone()

    def fit(
        self, setup: CheckInputs, *callbacks: Callback, most: Mapping[str, int] = {}, **changes: Any
    ) -> Result:
        """`changes` are to the settings. `most` cuts passes short, as in `Job`."""
        self._runs += 1
        every = [*setup.settings.callbacks, *callbacks]
        settings = replace(setup.settings, callbacks=every, **{"name": str(self._runs), **changes})
        sets = {k.removeprefix("valid/"): v for k, v in setup.data.items() if "/" in k}
        job = fit_job(
            settings, setup.learner, setup.data["train"], sets or setup.data.get("valid"), None
        )
        short = {name: _VALIDATED_BATCHES for name in job.data if name != "train"}
        with Launch(settings) as call:
            result = call.fit(replace(job, most={**short, **most}))
        self.warnings |= dict.fromkeys(result.warnings)
        return result
