"""Trains through Ray's real cluster launcher, on two hosts that share no disk.

The oracles are a plain loop and, for deterministic runs, the same run in a single process.
"""

import itertools
import re
from pathlib import Path

import block_models
import pytest
import torch
from machines import HOME, SUBNET, wait_until
from safetensors.torch import load_file
from script import recipe

import raytrainer as rt

pytestmark = pytest.mark.timeout(900)  # The first test also waits for `ray up`.

SCRIPT = "tests/system/hosts/script/train.py"


def steps_on(host, name):
    """Return (step, rank, workers) for each step that a worker on this host took part in."""
    notes = host.home / f"{name}.steps"
    lines = notes.read_text().split("\n")[:-1] if notes.exists() else []
    return sorted(tuple(map(int, line.split())) for line in lines)


def stored_run(cluster, name):
    return rt.open_run(cluster.head.home / "runs" / name)


def weights(run):
    return load_file(f"{run.checkpoint().path}/model.safetensors")


def assert_matches_single_process(run, steps, folder):
    expected = recipe.fit(
        exact=True, workers=0, device="cpu", max_steps=steps, storage_path=folder, progress="none"
    )
    assert run.status == "completed"
    assert run.steps()["step"].to_pylist() == list(range(1, steps + 1))
    torch.testing.assert_close(weights(run), expected.model.state_dict(), rtol=0, atol=0)


def plain_loop(steps):
    model = recipe.Net()
    optimizer = recipe.optimizer(model)
    for batch in itertools.islice(itertools.cycle(recipe.loader(shuffle=False)), steps):
        optimizer.zero_grad()
        recipe.step(model, batch).backward()
        optimizer.step()
    return model.state_dict()


def start_and_hold(cluster, name, step, options="--exact"):
    """Start an elastic run, and return its command once both hosts wait at the end of `step`."""
    command = cluster.submit(SCRIPT, f"{name} {options} --elastic --hold {step}")

    def both_are_waiting():
        assert command.running, str(command)
        hosts = enumerate((cluster.head, cluster.second))
        return all((step, rank, 2) in steps_on(host, name) for rank, host in hosts)

    wait_until(both_are_waiting, command.__str__)
    return command


def test_example_trains_on_both_hosts_right_after_ray_up(launched):
    output = launched.submit("examples/digits.py", "--epochs 3 --name digits").succeed()

    assert float(re.search(r"Validation accuracy: ([\d.]+)%", output)[1]) > 90
    actors = launched.listing("actors")
    nodes = {actor["node_id"] for actor in actors if actor["class_name"] == "TrainWorker"}
    assert len(nodes) == 2
    assert stored_run(launched, "digits").mlflow_run_id


def test_machines_have_a_route_only_to_each_other(launched):
    for machine in (launched.laptop, launched.head, launched.second):
        routes = machine.run("ip -4 route; ip -6 route").splitlines()
        assert {route.split()[0] for route in routes} - {"fe80::/64"} == {f"{SUBNET}.0/24"}


def test_each_host_installs_the_package_and_gets_nothing_else(cluster):
    for host in (cluster.head, cluster.second):
        where = host.run("python -c 'import raytrainer; print(raytrainer.__file__)'")
        assert where.startswith(f"{HOME}/raytrainer-env/")
    shipped = {path.name for path in (cluster.second.home / "raytrainer-source").iterdir()}
    made_by_pip = {"build", "raytrainer.egg-info"}
    assert shipped - made_by_pip == {"raytrainer", "pyproject.toml", "README.md", "versions.txt"}


def test_all_hosts_share_the_laptops_token_and_the_cluster_requires_it(cluster):
    machines = (cluster.laptop, cluster.head, cluster.second)
    assert len({(machine.home / ".ray/auth_token").read_text() for machine in machines}) == 1

    refused = cluster.head.start(
        "RAY_AUTH_TOKEN=another ray job list --address=http://127.0.0.1:8265"
    )
    assert refused.wait() != 0
    assert "Authentication" in refused.output


def test_two_hosts_match_a_plain_loop(cluster):
    cluster.submit(SCRIPT, "plain --steps 30").succeed()

    assert steps_on(cluster.head, "plain") == [(step, 0, 2) for step in range(1, 31)]
    assert steps_on(cluster.second, "plain") == [(step, 1, 2) for step in range(1, 31)]
    assert not (cluster.second.home / "recipe.py").exists()  # So raytrainer has shipped it.
    torch.testing.assert_close(weights(stored_run(cluster, "plain")), plain_loop(30))


def test_rank_0_on_another_host_saves_to_and_resumes_from_the_drivers_disk(cluster, tmp_path):
    options = f"away --exact --only-on {cluster.second.address}"
    cluster.submit(SCRIPT, f"{options} --steps 10").succeed()
    assert stored_run(cluster, "away").checkpoint().step == 10
    cluster.submit(SCRIPT, f"{options} --steps 30").succeed()

    assert steps_on(cluster.head, "away") == []
    each_once = [(step, rank, 2) for step in range(1, 31) for rank in (0, 1)]
    assert steps_on(cluster.second, "away") == each_once
    assert not (cluster.second.home / "runs").exists()
    run = stored_run(cluster, "away")
    assert [checkpoint.step for checkpoint in run.checkpoints] == [28, 30]  # The rest was pruned.
    assert_matches_single_process(run, 30, tmp_path)


def test_infeasible_request_is_rejected_with_the_numbers(cluster):
    command = cluster.submit(SCRIPT, "greedy --workers 5")

    assert command.wait() != 0
    assert "needs 5 workers with 1 CPU each, but the cluster has 2 CPU" in command.output
    assert "Waiting for room" not in command.output


def test_stopped_job_leaves_a_run_that_resumes(cluster, tmp_path):
    cluster.laptop.run("ray rsync-up ~/cluster.yaml tests/system/hosts/script/ '~/project/'")
    submit = "ray job submit --working-dir project"
    script = "python train.py job --exact --steps"
    job = cluster.head.start(f"{submit} --submission-id endless -- {script} 1000000")
    wait_until(lambda: len(steps_on(cluster.second, "job")) > 10 or not job.running, job.__str__)
    assert job.running, str(job)
    cluster.head.run("ray job stop endless")
    job.wait()

    run = stored_run(cluster, "job")
    assert (run.status, run.reason) == ("interrupted", "SIGTERM"), str(job)
    assert "The script went on" not in job.output
    last = run.checkpoint().step
    assert last == steps_on(cluster.second, "job")[-1][0]

    output = cluster.head.run(f"{submit} -- {script} {last + 10}")
    assert f"The script went on after {last + 10} steps" in output
    assert steps_on(cluster.second, "job") == [(step, 1, 2) for step in range(1, last + 11)]
    assert_matches_single_process(run, last + 10, tmp_path)


def test_run_survives_a_network_partition(cluster, tmp_path):
    command = start_and_hold(cluster, "cut", 10)
    cluster.is_complete = False
    cluster.second.cut_off()
    try:
        for host in (cluster.head, cluster.second):
            (host.home / "cut.go").touch()
        command.succeed()
        # Else the next test could mistake the node, which Ray is about to drop, for a live one.
        wait_until(lambda: cluster.second.address not in cluster.live_nodes(), "Ray to notice")
    finally:
        cluster.second.reconnect()

    assert steps_on(cluster.head, "cut")[10:] == [(step, 0, 1) for step in range(11, 31)]
    assert_matches_single_process(stored_run(cluster, "cut"), 30, tmp_path)


def test_fsdp_run_survives_a_host_losing_power(cluster):
    command = start_and_hold(cluster, "killed", 10, "--strategy fsdp")
    wait_until(lambda: stored_run(cluster, "killed").checkpoints, command.__str__)
    saved = Path(stored_run(cluster, "killed").checkpoint().path)
    assert len(list(saved.glob("model-*-of-00002.safetensors"))) == 2
    torch.testing.assert_close(block_models.stored_weights(saved), plain_loop(7))
    cluster.is_complete = False
    cluster.second.power_off()
    (cluster.head.home / "killed.go").touch()
    command.succeed()

    alone = [step for step, _, workers in steps_on(cluster.head, "killed") if workers == 1]
    assert alone == list(range(10, 31))  # The replica has step 9, and the checkpoint step 7.
    torch.testing.assert_close(weights(stored_run(cluster, "killed")), plain_loop(30))
