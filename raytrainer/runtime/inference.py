"""One generation of an `evaluate` or a `predict`."""

from __future__ import annotations

from functools import partial

import torch

from raytrainer.checkpoint.contents import contents_of
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.checkpoint.store import open_checkpoint
from raytrainer.control.coordinator import StopRequest, SyncRequest
from raytrainer.data.loader import StepLoader
from raytrainer.data.map_style import MapStyleLoader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.distributed.data_parallel import broadcast_model
from raytrainer.errors import ConfigError, TrainingError
from raytrainer.identity.data import data_facts, describe_order
from raytrainer.identity.facts import Identity
from raytrainer.introspection.value_state import digest
from raytrainer.metrics.accumulator import ComputedMetrics
from raytrainer.model import load
from raytrainer.model.build import put
from raytrainer.runtime.builder import Components
from raytrainer.runtime.job import JobFinished
from raytrainer.state.no_op_detection import NOTHING_MEASURED
from raytrainer.tracking.events import SplitEnded
from raytrainer.train.control_sync import RegroupError, ask
from raytrainer.train.errors import AgreedFailureError
from raytrainer.train.evaluation import Evaluator, Predictions
from raytrainer.train.prediction_writer import PredictionIdentity, PredictionWriter
from raytrainer.utils.pytree import fingerprint, tensors_in


def take_weights(build: Components, evaluator: Evaluator, board: PeerRpc) -> None:
    """Worker 0 reads a checkpoint for all, unless each needs only its rows."""
    faults, mesh, sharding = evaluator.faults, evaluator.mesh, build.sharding
    if build.job.start_from is None:
        build.place(mesh)
        build.init.read(sharding, verify=mesh.world.rank == 0)
        broadcast_model(mesh, sharding)
        return
    folder = evaluator.link.reach(build.job.start_from)
    load.offer(board, folder)
    about = faults.broadcast_result(
        lambda: contents_of(open_checkpoint(folder), only_weights=True).about
    )
    if sharding.needs_group:
        board.all_gather_addresses()
    with board.calls() as call:
        if reads := sharding.needs_group or mesh.world.rank == 0:
            with faults.held():
                contents = load.open_on_any(call, folder, about, only_weights=True)
                weights = load.fitted(sharding, contents)
        faults.sync_errors()
        build.place(mesh)
        if about["left_out"]:
            build.init.read(sharding, verify=mesh.world.rank == 0)
        if reads:
            with faults.held():
                load.fill(sharding, weights, contents)
        faults.sync_errors()
    if not sharding.needs_group:
        weights = mesh.world.broadcast_state(build.model.state_dict(), 0)
        if mesh.world.rank != 0:
            put(build.model, weights)


def infer(build: Components, evaluator: Evaluator) -> JobFinished:
    faults, link = evaluator.faults, evaluator.link
    values: dict[str, float] = {}
    found: Predictions = []
    build.context.state.clear()  # An earlier generation may have got part of the way.
    for name, feed in build.feeds.items():
        with evaluator.activity("computing"):
            done = _pass_over(feed, build, evaluator)
        requests = faults.sync_errors(SyncRequest(leaving=link.leaving))
        if done is None:
            verdict = faults.broadcast_result(partial(ask, link, evaluator.activity, requests))
            if verdict.stop is None:
                raise RegroupError(verdict.save_first)
            return JobFinished(stop=verdict.stop)
        if isinstance(done, ComputedMetrics):
            values |= done.values
            evaluator.outbox.announce(SplitEnded(split=name, epoch=1, step=0, metrics=done.values))
        else:
            found = done
    if (
        build.job.kind == "evaluate"
        and not values
        and not any(faults.sync_errors(build.inbox.has_media))
    ):
        faults.hold(ConfigError(NOTHING_MEASURED))
        faults.sync_errors()
    return JobFinished(stop=StopRequest("completed", ""), values=values, predictions=found)


def _pass_over(
    feed: StepLoader, build: Components, evaluator: Evaluator
) -> ComputedMetrics | Predictions | None:
    if build.job.kind != "predict":
        return evaluator.measure(feed)
    if build.job.output is None:
        return evaluator.predict(feed)
    weights = filter(torch.is_tensor, build.model.state_dict(keep_vars=True).values())
    exact = {
        "set of weights": digest(build.sharding.all_reduce_checksums(list(weights)), 8),
        "data length": feed.num_samples,
        "batch size": feed.batch_size,
        "first batch": evaluator.faults.broadcast_result(partial(_first_batch, feed)),
    }
    assert build.job.resuming is not None
    files = evaluator.link.reach(build.job.output)
    job = evaluator.faults.broadcast_result(partial(_job_identity, feed, build))
    identity = PredictionIdentity(
        files=files, exact=exact, job=job, if_exists=build.job.resuming.if_exists
    )
    output = PredictionWriter(
        files=files,
        feed=feed,
        mesh=evaluator.mesh,
        faults=evaluator.faults,
        identity=identity,
        call=evaluator.link.call,
        guard=evaluator.link.guard,
    )
    try:
        return evaluator.predict_into(feed, output)
    except AgreedFailureError as failed:
        if isinstance(failed.failure.error(), TrainingError):
            output.note_failure()
        raise


def _job_identity(feed: StepLoader, build: Components) -> Identity:
    data = build.data[feed.name]
    order = {"the order": describe_order(data), "the number of batches": feed.batches_per_epoch}
    return build.as_built | {"data": data_facts(feed, data, load_samples=True) | order}


def _first_batch(feed: StepLoader) -> int | None:
    """Only of data with indices. A stream might not give it again."""
    window = (
        next(feed.open_limited(0, 0, BatchSplitter()), None)
        if isinstance(feed, MapStyleLoader)
        else None
    )
    return (
        fingerprint([[p.batch, tensors_in(p.batch)] for p in window.microbatches])
        if window
        else None
    )
