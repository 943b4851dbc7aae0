"""A `fit` that goes one validation at a time, and waits in between."""

from __future__ import annotations

import queue
import threading
from typing import Any

from raytrainer.call import Call
from raytrainer.cluster.pool import Pool
from raytrainer.driver.session import Session
from raytrainer.record.events import Paused
from raytrainer.result import Result
from raytrainer.settings import Settings
from raytrainer.worker.job import Job


class Stepwise:
    def __init__(self, settings: Settings, job: Job, pool: Pool | None) -> None:
        self._settings = settings
        self._news: queue.SimpleQueue[Paused | Result | BaseException] = queue.SimpleQueue()
        self._session: Session | None = None
        self._step = 0  # Of the last pause.
        self._thread = threading.Thread(
            target=self._fit, args=(job, pool), name="raytrainer-trial", daemon=True
        )
        self._thread.start()

    def advance(self) -> Paused | Result:
        """Train on to the next validation, or to the end."""
        if self._session is not None and self._step:
            self._session.released = self._step
        while isinstance(news := self._news.get(), Paused) and news.row["step"] <= self._step:
            pass  # It was told again, in case a restarted metrics actor had lost it.
        if isinstance(news, BaseException):
            raise news
        if isinstance(news, Paused):
            self._step = news.row["step"]
        return news

    def stop(self, reason: str) -> None:
        """Returns once the run has saved and ended."""
        self._settings.interrupter.stop(reason)
        self._thread.join()

    def _fit(self, job: Job, pool: Pool | None) -> None:
        news: Any
        try:
            with Call(self._settings, pool) as call:
                news = call.fit(job, self._gate)
        except BaseException as error:
            news = error
        self._news.put(news)

    def _gate(self, session: Session) -> None:
        session.released, session.on_pause = 0, self._news.put
        self._session = session
