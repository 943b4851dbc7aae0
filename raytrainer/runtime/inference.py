"""Runs `evaluate` or `predict` on one worker, until it ends or the set of workers changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from raytrainer.checkpoint.contents import files_to_read
from raytrainer.checkpoint.peer_rpc import PeerRpc
from raytrainer.checkpoint.store import manifest_of, open_checkpoint
from raytrainer.checkpoint.verification import sync_verification
from raytrainer.control.coordinator import StopRequest, SyncRequest
from raytrainer.data.loader import StepLoader
from raytrainer.data.map_style import MapStyleLoader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.distributed.data_parallel import broadcast_model
from raytrainer.distributed.read_sync import sync_reads
from raytrainer.distributed.state_transfer import broadcast_state
from raytrainer.errors import ConfigError, TrainingError
from raytrainer.identity.comparison import Identity
from raytrainer.identity.data import data_facts, describe_order
from raytrainer.introspection.value_state import digest
from raytrainer.metrics.accumulator import ComputedMetrics
from raytrainer.model import load, ties
from raytrainer.model.build import load_state, preserving_modes
from raytrainer.runtime.builder import Components
from raytrainer.runtime.imported_start import sync_read
from raytrainer.runtime.job import JobFinished
from raytrainer.state.empty_run_check import NOTHING_MEASURED
from raytrainer.tracking.events import SplitEnded
from raytrainer.train.control_sync import RegroupError, ask_coordinator
from raytrainer.train.data_scope import DataScope
from raytrainer.train.error_sync import AgreedFailureError
from raytrainer.train.evaluation import Evaluator, Predictions
from raytrainer.train.prediction_writer import PredictionIdentity, PredictionWriter
from raytrainer.utils.hashing import fingerprint
from raytrainer.utils.pytree import tensors_in

T = TypeVar("T")


def load_inference_weights(components: Components, evaluator: Evaluator, peer_rpc: PeerRpc) -> None:
    """Load the model's weights on every rank. This is a collective.

    Rank 0 reads the checkpoint and broadcasts it, unless each rank needs only its own shards.
    """
    error_sync, mesh, layout = evaluator.error_sync, evaluator.mesh, components.layout
    if components.job.start_from is None:
        components.place_model(mesh)
        components.initializer.read(layout, mesh.world)
        broadcast_model(mesh, layout)
        return
    folder = evaluator.control_client.resolve_files(components.job.start_from)
    adapter = components.job.config.checkpoint_adapter
    if components.job.imports:
        read = partial(adapter.read_weights, folder, layout.model, evaluator.event_buffer.warn)
        imported = sync_read(read, folder, layout, mesh.world, error_sync)
        components.place_model(mesh)
        if not imported.is_complete:
            components.initializer.read(layout, mesh.world)
        imported.load_into(layout)
        broadcast_model(mesh, layout)
        return
    load.serve_checkpoint(peer_rpc, folder)
    manifest = error_sync.broadcast_result(lambda: manifest_of(open_checkpoint(folder)))
    is_reader = layout.needs_group or mesh.world.rank == 0
    names = files_to_read(manifest, only_weights=True)
    verdict = sync_verification(mesh.world, folder if is_reader else None, manifest, names)
    if verdict.error is not None:
        error_sync.capture(verdict.error)
    error_sync.sync_errors()
    if layout.needs_group:
        peer_rpc.all_gather_addresses()
    extra_state = None
    with peer_rpc.connect() as peer_call:
        if is_reader:
            with error_sync.capturing():
                contents = load.open_served_checkpoint(
                    peer_call, verdict, manifest, str(folder), only_weights=True
                )
                weights = load.matched_weights(layout, contents)
                if mesh.world.rank == 0:
                    ties.check_ties(ties.prefixed_modules(layout.model), weights, contents.location)
        error_sync.sync_errors()
        components.place_model(mesh)
        if manifest["left_out"]:
            components.initializer.read(layout, mesh.world)
        # A sharded model's load has collectives, and there no rank waits while another reads all.
        with contextlib.nullcontext() if layout.needs_group else sync_reads(mesh.world):
            if is_reader:
                with error_sync.capturing():
                    load.load_checkpoint_weights(layout, weights, contents)
                    extra_state = contents.extra_state
        error_sync.sync_errors()
    if not layout.needs_group:
        weights = broadcast_state(
            mesh.world,
            components.model.state_dict(),
            0,
            device=layout.device,
            into=load.weight_destinations(components.model),
        )
        if mesh.world.rank != 0:
            load_state(components.model, weights)
    if manifest["other_weights"]:
        extra_state = mesh.world.broadcast_object(extra_state)
        with error_sync.capturing():
            adapter.load_extra_state(components.model, extra_state)
        error_sync.sync_errors()


def infer(components: Components, evaluator: Evaluator) -> JobFinished:
    """Evaluate or predict over each data set, and return the result. This is a collective.

    Raises `RegroupError` if interrupted because a worker is joining or leaving. The new set of
    workers then calls this again.
    """
    error_sync, client = evaluator.error_sync, evaluator.control_client
    values: dict[str, float] = {}
    predictions: Predictions = []
    components.context.state.clear()  # An earlier generation may have got part of the way.
    components.evaluation_hooks.restart()
    for name, loader in components.loaders.items():
        with evaluator.timer("computing"):
            result = _run_pass(loader, components, evaluator)
        requests = error_sync.sync_errors(SyncRequest(leaving=client.is_leaving))
        if result is None:
            decision = error_sync.broadcast_result(
                partial(ask_coordinator, client, evaluator.timer, requests)
            )
            if decision.stop is None:
                raise RegroupError(decision.save_first)
            return JobFinished(stop=decision.stop)
        if isinstance(result, ComputedMetrics):
            values |= result.values
            evaluator.event_buffer.announce(
                SplitEnded(split=name, epoch=1, step=0, metrics=result.values)
            )
        else:
            predictions = result
    if (
        components.job.kind == "evaluate"
        and not (values or components.evaluation_hooks.has_collected)
        and not any(error_sync.sync_errors(components.user_requests.has_media))
    ):
        error_sync.capture(ConfigError(NOTHING_MEASURED))
        error_sync.sync_errors()
    return JobFinished(
        stop=StopRequest("completed", ""),
        values=values,
        predictions=predictions,
        callback_states=components.callback_states(),
    )


def _run_pass(
    loader: StepLoader, components: Components, evaluator: Evaluator
) -> ComputedMetrics | Predictions | None:
    """Evaluate or predict over one loader. Return None if the pass was interrupted."""
    if components.job.kind != "predict":
        return components.evaluation_hooks.measure(evaluator, loader)
    if components.job.output is None:
        return evaluator.predict(loader)
    weights = filter(torch.is_tensor, components.model.state_dict(keep_vars=True).values())
    exact = {
        "set of weights": digest(components.layout.all_reduce_checksums(list(weights)), 8),
        "data length": loader.num_samples,
        "batch size": loader.batch_size,
        "first batch": _load_on_rank_zero(
            partial(_first_batch_fingerprint, loader), loader, evaluator
        ),
    }
    assert components.job.resume_info is not None
    files = evaluator.control_client.resolve_files(components.job.output)
    job = _load_on_rank_zero(partial(_job_identity, loader, components), loader, evaluator)
    identity = PredictionIdentity(
        files=files, exact=exact, job=job, if_exists=components.job.resume_info.if_exists
    )
    output = PredictionWriter(
        files=files,
        loader=loader,
        mesh=evaluator.mesh,
        error_sync=evaluator.error_sync,
        identity=identity,
        call=evaluator.control_client.call,
        guard=evaluator.control_client.raise_if_replaced,
    )
    try:
        return evaluator.predict_into(loader, output)
    except AgreedFailureError as failed:
        if isinstance(failed.failure.to_error(), TrainingError):
            output.record_failure()
        raise


def _load_on_rank_zero(work: Callable[[], T], loader: StepLoader, evaluator: Evaluator) -> T:
    """Run `work`, which loads samples and so may use the model, on rank 0. Broadcast its result."""
    world, model, results = evaluator.mesh.world, evaluator.context.model, []
    if world.rank == 0:
        with (
            evaluator.error_sync.capturing(),
            preserving_modes(model),
            torch.no_grad(),
            DataScope(loader, evaluator.layout).with_model(),
        ):
            model.eval()
            results.append(work())
    evaluator.error_sync.sync_errors()
    result: T = world.broadcast_object(results)[0]
    return result


def _job_identity(loader: StepLoader, components: Components) -> Identity:
    """Fingerprint the code, model and data of a `predict` that writes to an `output` folder.

    The fingerprints tell whether predictions already in that folder came from the same inputs.
    """
    data = components.data[loader.name]
    order = {"the order": describe_order(data), "the number of batches": loader.batches_per_epoch}
    return components.initial_identity | {
        "data": data_facts(loader, data, load_samples=True) | order
    }


def _first_batch_fingerprint(loader: StepLoader) -> int | None:
    """Return a fingerprint of the first batch, or None unless the data is map-style.

    Reading ahead in an `IterableDataset` might use that batch up.
    """
    step_batch = (
        next(loader.open_limited(0, 0, BatchSplitter()), None)
        if isinstance(loader, MapStyleLoader)
        else None
    )
    return (
        fingerprint(
            [
                [microbatch.batch, tensors_in(microbatch.batch)]
                for microbatch in step_batch.microbatches
            ]
        )
        if step_batch
        else None
    )
