"""A pass over data without updates: each sample once, and no collective until the end."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from raytrainer.data.feed import Feed, Piece, Window
from raytrainer.data.kinds import disagreement, empty
from raytrainer.data.nested import map_tensors
from raytrainer.data.seeding import mix, reseed
from raytrainer.engine import lockstep
from raytrainer.engine.failure import is_out_of_memory
from raytrainer.engine.model import keeping_modes
from raytrainer.engine.reader import Reader
from raytrainer.engine.site import Site
from raytrainer.errors import ConfigError
from raytrainer.learner import Output
from raytrainer.metrics.events import BatchesDone, SplitStarted
from raytrainer.metrics.tally import Tally, for_split

_PROGRESS_SECONDS = 0.2


@dataclass
class _Pass:
    whole: bool = False
    windows: int = 0
    fingerprint: int = 0
    too_large: int = 0  # The samples in a piece that did not fit in memory.


def measure(site: Site, feed: Feed, run_total: int | None = None) -> dict[str, float] | None:
    """The metrics over `feed`, on every worker; or `None` if the pass was broken off."""
    tally = Tally(for_split(site.plan.metrics, "valid"), site.device)
    step = site.learner.valid_step or site.learner.step

    def visit(window: int, piece: Piece) -> None:
        output, weight = site.forward(step, piece)
        if weight:
            if output.loss is not None:
                tally.add_number("loss", output.loss, weight)
            site.forward.count(tally, output, weight)
            tally.commit()

    return (
        merged(site, tally, feed.name) if _cover(site, feed, visit, tally.load, run_total) else None
    )


def merged(site: Site, tally: Tally, prefix: str) -> dict[str, float]:
    """Every worker's share of `tally`, merged and computed once."""
    group, own = site.group, tally.shares()
    held = [group.share(own, rank, group.rank == 0) for rank in range(group.size)]
    return site.on_first(lambda: tally.compute([s for shares in held for s in shares], prefix))


def predictions(site: Site, feed: Feed) -> list[tuple[tuple[int, ...], Any]] | None:
    """This worker's predictions, each with its place in the data's order."""
    learner = site.learner
    found: list[tuple[tuple[int, ...], Any]] = []

    def visit(window: int, piece: Piece) -> None:
        output = site.forward.call(
            learner.predict_step or learner.valid_step or learner.step, piece
        )
        if output is None:
            return
        preds = output.preds if isinstance(output, Output) else output
        if preds is None or (torch.is_tensor(preds) and preds.ndim == 0):
            raise ConfigError(
                "predict found no predictions: return rt.Output(preds=...) from the step, or "
                "give the learner a predict_step"
            )
        place = (site.group.rank if feed.own_split else 0, window, piece.number)
        found.append((place, map_tensors(preds, lambda tensor: tensor.to("cpu", copy=True))))

    return found if _cover(site, feed, visit, found.clear, None) else None


def _cover(
    site: Site,
    feed: Feed,
    visit: Callable[[int, Piece], None],
    start_over: Callable[[], None],
    run_total: int | None,
) -> bool:
    """Visit this worker's pieces. Returns, alike on all, whether every worker got through."""
    context = site.context
    while True:
        site.outbox.announce(
            SplitStarted(
                split=feed.name,
                epoch=context.epoch,
                step=context.step,
                done=0,
                total=feed.batches,
                run_total=run_total,
            )
        )
        own = _Pass()
        with keeping_modes(site.model), torch.no_grad():
            site.model.eval()
            try:
                _visit_all(site, feed, visit, own)
            except Exception as error:
                auto = site.learner.micro_batch_size == "auto" and not site.learner.lockstep
                if not (auto and is_out_of_memory(error)):
                    own.too_large = 0
                    site.fail(error)
                    site.link.alarm()
        passes = site.group.gather(own)
        if largest := max(each.too_large for each in passes):
            site.halve(largest, feed.sliceable)
            if feed.sliceable and largest > 1:
                start_over()
                continue
        if not all(each.whole for each in passes):
            return False
        if not any(each.windows for each in passes):
            context._fail(empty(feed.name))
        elif not feed.own_split and len({each.fingerprint for each in passes}) > 1:
            context._fail(disagreement(feed.name))
        else:
            return True
        return False


def _visit_all(site: Site, feed: Feed, visit: Callable[[int, Piece], None], own: _Pass) -> None:
    cut, shown = site.cut(), time.monotonic()
    together = site.learner.lockstep and site.group.size > 1
    if together:
        lockstep.check_feed(feed, cut)
    # Always as the first epoch, so that one validation can be compared with the next.
    reader = Reader(partial(feed.open, 0, 0, cut), site.device, site.pulse)
    while True:
        window: Window | None = reader.current()
        leave = site.link.meet or site.link.leaving
        if together:
            leave = lockstep.agree(feed.name, leave, len(window.pieces) if window else 0)
        site.group.check()
        if window is None:
            own.whole = not (together and leave)
            return
        if leave:
            site.link.alarm()
            return
        for piece in window.pieces:
            site.pulse.enter("computing")
            reseed(*feed.key, "step", own.windows, piece.number, device=site.device)
            own.too_large = piece.samples
            visit(own.windows, piece)
            own.too_large = 0
        if site.device.type != "cpu":
            reader.load_ahead()
        reader.advance()
        own.windows, own.fingerprint = own.windows + 1, mix(own.fingerprint, window.fingerprint)
        if time.monotonic() - shown > _PROGRESS_SECONDS:
            shown = time.monotonic()
            site.outbox.announce(BatchesDone(done=own.windows))
