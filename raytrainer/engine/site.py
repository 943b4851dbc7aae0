"""What one worker has whatever its job: the model, the data, and its lines to the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from raytrainer.data.cutting import Cut
from raytrainer.data.kinds import make_feed
from raytrainer.engine import lockstep
from raytrainer.engine.context import Context
from raytrainer.engine.failure import FailedError, Failure
from raytrainer.engine.forward import Forward
from raytrainer.engine.group import Group
from raytrainer.engine.job import Job, Link
from raytrainer.engine.model import build_model
from raytrainer.engine.strategy import broadcast_all
from raytrainer.errors import ConfigError
from raytrainer.metrics.outbox import Outbox
from raytrainer.metrics.system import Pulse

T = TypeVar("T")


class Site:
    def __init__(self, job: Job, device: torch.device, link: Link, outbox: Outbox, pulse: Pulse):
        self.job, self.plan, self.learner = job, job.plan, job.learner
        self.device, self.link, self.outbox, self.pulse = device, link, outbox, pulse
        self.group = Group()
        self.feeds = {
            name: make_feed(name, data, job.plan.seed, job.kind == "fit" and name == "train")
            for name, data in job.data.items()
        }
        self.model = build_model(job.learner.model, job.plan.seed).to(device)
        self.context = Context(self.model, device, outbox)
        self.forward = Forward(job.learner, self.model, self.context)
        micro = job.learner.micro_batch_size
        self.micro = None if isinstance(micro, str) else micro
        synced = any(isinstance(module, nn.SyncBatchNorm) for module in self.model.modules())
        self.lockstep = job.learner.lockstep or (synced and job.kind == "fit")

    def cut(self, batches: int = 1) -> Cut:
        return Cut(self.group.rank, self.group.size, batches, self.micro, self.plan.deterministic)

    def fail(self, error: BaseException) -> None:
        """Keep an error of the user's code for the next vote, and see that the others get there."""
        first = self.context._failure is None
        self.context._fail(error)
        if first and self.lockstep and self.group.size > 1:
            if not lockstep.is_ours():
                raise error  # The launcher's group is not ours to destroy. It ends the others.
            lockstep.end()

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on worker 0 alone. All get its small result, or all raise its error."""
        value = None
        if self.group.rank == 0:
            try:
                value = work()
            except Exception as error:
                self.context._fail(error)
                value = self.context._failure  # type: ignore[assignment]
        told: Any = self.group.tell(value)
        if isinstance(told, Failure):
            raise FailedError([told])
        return told  # type: ignore[no-any-return]

    def take_first_model(self) -> None:
        """Give every worker the weights of worker 0."""
        tensors = [*self.model.parameters(), *self.model.buffers()]
        broadcast_all(self.group, [t.detach() for t in tensors if not t.is_sparse], 0)

    def halve(self, largest: int, sliceable: bool) -> None:
        """After running out of memory on a piece of `largest` samples."""
        if largest <= 1 or not sliceable:
            why = "one sample does not fit" if sliceable else "its batches arrive collated"
            self.context._fail(ConfigError(f"Out of memory, and a piece cannot shrink: {why}"))
            return
        self.micro = -(-largest // 2)
        self.outbox.note(f"Out of memory: micro_batch_size is now {self.micro}", "WARNING")
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def close(self) -> None:
        for feed in self.feeds.values():
            feed.close()
