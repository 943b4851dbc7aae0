"""Nodes that are drained, and workers that must lie on certain nodes."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import helpers
import numpy as np
import pytest
import ray
import ray_datasets
import servers
from ray.train import ScalingConfig

import raytrainer as rt
from raytrainer.runtime.ray.nodes import resolve

DATA = helpers.loader(24, 8)


def noting(notes):
    """A learner whose workers note each step, their number, and their node."""

    def step(model, batch):
        context, node = rt.context(), ray.get_runtime_context().get_node_id()
        notes.add(context.step, context.rank, context.world_size, int(node, 16))
        time.sleep(0.02)
        return helpers.mse(model, batch)

    return helpers.learner(step=step, optimizer=helpers.adamw)


def places(notes):
    """The nodes of each step that all its workers have noted."""
    steps = {}
    for step, _, size, node in notes.rows():
        steps.setdefault((step, size), []).append(f"{node:056x}")
    return [sorted(found) for (_, size), found in steps.items() if len(found) == size]


def wait_for(notes, *nodes):
    helpers.wait_until(lambda: sorted(node.node_id for node in nodes) in places(notes)[-1:])


def fit_while(trainer, notes, happen):
    """Trains until `happen` is over. No step may be computed twice, or differ from the loop's."""

    trainer.epochs = 10**6
    trainer.checkpoints = trainer.checkpoints and rt.Checkpoints(every=rt.Every(steps=10**9))
    with ThreadPoolExecutor(1) as threads:
        fitting = threads.submit(trainer.fit, noting(notes), DATA)
        try:
            happen()
        finally:
            trainer.interrupter.stop("the test is over")
            result = fitting.result()
    assert [row[0] for row in notes.rows() if row[1] == 0] == list(range(1, result.steps + 1))
    batches = (list(DATA) * result.steps)[: result.steps]
    helpers.assert_close(result.model, helpers.plain_loop(batches, optimizer=helpers.adamw), 1e-4)


def give_notice(cluster, node):
    """Through the example, from a stand-in for AWS's metadata service."""
    answers = [(404, b""), (200, b'{"action": "terminate"}')]

    def answer(headers, body):
        return answers.pop(0) if headers["X-aws-ec2-metadata-token"] == "ok" else (200, b"ok")

    with servers.gateway(None, answer) as uri:
        command = [sys.executable, helpers.ROOT / "examples/spot_notice.py"]
        command += [f"--address={cluster.address}", f"--node-id={node.node_id}"]
        environment = {**os.environ, "AWS_EC2_METADATA_SERVICE_ENDPOINT": uri}
        environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        subprocess.run(command, env=environment, check=True, timeout=100)
    assert not answers


@pytest.fixture
def notes(tmp_path):
    return helpers.Notes(tmp_path / "notes")


def test_a_drained_node_hands_its_share_over_and_no_room_stays_idle(trainer, nodes, notes):
    def happen():
        wait_for(notes, stays, doomed)
        spare = nodes.add_node(num_cpus=1)
        give_notice(nodes, doomed)
        wait_for(notes, stays, spare)
        nodes.remove_node(doomed)
        last = nodes.add_node(num_cpus=1)  # Ray puts the room that was lost here.
        wait_for(notes, stays, last)
        helpers.wait_until(lambda: ray.available_resources().get("CPU") == 1)

    stays, doomed, events = nodes.add_node(num_cpus=1), nodes.add_node(num_cpus=1), helpers.Events()
    own = trainer(workers=2, strategy="zero1", checkpoints=None, progress=events)
    fit_while(own, notes, happen)
    assert events.of(rt.WorkersChanged)[0].reason.endswith("node is draining")


@pytest.mark.slow
def test_ray_data_goes_on_with_the_next_batch_when_a_node_is_drained(trainer, nodes, notes):
    def pad(batch):  # So that the blocks lie on nodes, and the other node's worker gets its share.
        return batch | {"padding": np.zeros((len(batch["id"]), 1 << 12), np.uint8)}

    def step(model, batch):
        time.sleep(0.02)
        return noting_rows(model, batch)

    noting_rows, events = ray_datasets.noting_step(notes), helpers.Events()
    _, doomed = nodes.add_node(num_cpus=1), nodes.add_node(num_cpus=1)
    data = rt.RayData(ray_datasets.ranged(1200, blocks=20).map_batches(pad), batch_size=6)
    own = trainer(workers=2, epochs=10**6, progress=events)
    with ThreadPoolExecutor(1) as threads:
        fitting = threads.submit(own.fit, helpers.learner(step=step), data)
        try:
            helpers.wait_until(lambda: len(notes.rows()) > 100)
            nodes.add_node(num_cpus=1)
            give_notice(nodes, doomed)
            helpers.wait_until(lambda: events.of(rt.WorkersChanged))
            moved = len(notes.rows())
            helpers.wait_until(lambda: len(notes.rows()) > moved + 100)
        finally:
            own.interrupter.stop("the test is over")
            steps = fitting.result().steps

    assert len(notes.rows()) == 6 * steps
    starts = (6 * number % 1200 for number in range(steps))
    assert ray_datasets.steps_in(notes) == [set(range(start, start + 6)) for start in starts]


@pytest.mark.slow
def test_workers_that_are_all_drained_go_on_from_a_checkpoint_of_that_step(trainer, nodes, notes):
    def happen():
        wait_for(notes, doomed, doomed)
        give_notice(nodes, doomed)
        helpers.wait_until(
            lambda: doomed.node_id not in {n["NodeID"] for n in ray.nodes() if n["Alive"]}
        )
        spare = nodes.add_node(num_cpus=2)
        wait_for(notes, spare, spare)

    doomed = nodes.add_node(num_cpus=2)
    workers = ScalingConfig(num_workers=2, placement_strategy="STRICT_PACK")
    fit_while(trainer(workers=workers), notes, happen)


@pytest.mark.slow
def test_an_elastic_range_keeps_to_a_strict_spread(trainer, nodes, notes):
    def happen():
        wait_for(notes, first)
        wait_for(notes, first, nodes.add_node(num_cpus=2))

    first = nodes.add_node(num_cpus=2)
    workers = ScalingConfig(num_workers=(1, 3), placement_strategy="STRICT_SPREAD")
    fit_while(trainer(workers=workers), notes, happen)
    assert all(len(set(step)) == len(step) for step in places(notes))


@pytest.mark.slow
def test_a_sweep_keeps_its_labels_its_spread_and_its_driver(trainer, nodes, notes):
    def build(config):
        assert ray.get_runtime_context().get_node_id() == here
        return noting(notes), DATA

    here = nodes.head_node.node_id
    added = [
        nodes.add_node(num_cpus=2, labels={"disk": disk}, node_ip_address=f"127.0.0.{number}")
        for number, disk in enumerate(["slow", "fast", "slow", "fast"], 2)
    ]
    wanted = [node.node_id for node in added[1::2]]
    workers = ScalingConfig(
        num_workers=2, placement_strategy="STRICT_SPREAD", label_selector={"disk": "fast"}
    )
    trainer(workers=workers, monitor="train/loss").sweep(build, {})
    assert places(notes) == [sorted(wanted)] * 3


@pytest.mark.slow
def test_an_autoscaler_is_seen_from_off_the_head(nodes, tmp_path):
    """The driver has another home, and so not the cluster's file."""

    def plan():
        os.environ["HOME"] = "/nowhere"
        return str(resolve(2, "auto", is_private=False))

    nodes.add_node(num_cpus=1)
    file = Path("~/ray_bootstrap_config.yaml").expanduser()
    kind = {"max_workers": 3, "resources": {"CPU": 4, "GPU": 1}}
    file.write_text(json.dumps({"max_workers": 3, "available_node_types": {"gpu": kind}}))
    try:
        assert ray.get(ray.remote(plan).remote()) == "2 workers with 1 CPU, 1 GPU each"
    finally:
        file.write_text("{}")


CLIENT = """
    import helpers, raytrainer as rt

    result = rt.Trainer(workers=1, loggers=[], progress="none").fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
"""


@pytest.mark.slow
def test_a_client_on_the_clusters_own_machine_trains(nodes, tmp_path):
    nodes.add_node(num_cpus=1)
    address = f"ray://127.0.0.1:{nodes.head_node._ray_params.ray_client_server_port}"
    process = helpers.python(CLIENT, cwd=tmp_path, env={**os.environ, "RAY_ADDRESS": address})
    output = process.communicate()[0]
    assert process.returncode == 0, output
