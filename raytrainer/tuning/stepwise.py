"""A `fit` that goes one validation at a time, and waits in between."""

from __future__ import annotations

import queue
import threading
from typing import Any

from raytrainer.call import Launch
from raytrainer.cluster.pool import ActorPool
from raytrainer.driver.session import DriverSession
from raytrainer.record.events import TrialPaused
from raytrainer.result import Result
from raytrainer.settings import TrainerConfig
from raytrainer.worker.job import Job


class StepwiseFit:
    def __init__(self, settings: TrainerConfig, job: Job, pool: ActorPool | None) -> None:
        self._settings = settings
        self._news: queue.SimpleQueue[TrialPaused | Result | BaseException] = queue.SimpleQueue()
        self._session: DriverSession | None = None
        self._step = 0  # Of the last pause.
        self._thread = threading.Thread(
            target=self._fit, args=(job, pool), name="raytrainer-trial", daemon=True
        )
        self._thread.start()

    def advance(self) -> TrialPaused | Result:
        """Train on to the next validation, or to the end."""
        if self._session is not None and self._step:
            self._session.released = self._step
        while isinstance(news := self._news.get(), TrialPaused) and news.row["step"] <= self._step:
            pass  # It was told again, in case a restarted metrics actor had lost it.
        if isinstance(news, BaseException):
            raise news
        if isinstance(news, TrialPaused):
            self._step = news.row["step"]
        return news

    def stop(self, reason: str) -> None:
        """Returns once the run has saved and ended."""
        self._settings.interrupter.stop(reason)
        self._thread.join()

    def _fit(self, job: Job, pool: ActorPool | None) -> None:
        news: Any
        try:
            with Launch(self._settings, pool) as call:
                news = call.fit(job, self._gate)
        except BaseException as error:
            news = error
        self._news.put(news)

    def _gate(self, session: DriverSession) -> None:
        session.released, session.on_pause = 0, self._news.put
        self._session = session
