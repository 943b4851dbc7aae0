"""Trains on two hosts with two GPUs each, against a plain loop.

Each host's name resolves to loopback, so NCCL and Gloo must be given the right interface.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import gpus
import pytest
from hosts.machines import CHECKOUT, Machine, skip_unless_possible

pytestmark = gpus.simulated_only

SCRIPT = """
import socket, sys, gpus, helpers, raytrainer as rt

def check_placement(context):
    place = socket.gethostname(), context.device.index
    assert place[0] == ["head", "second"][context.rank // 2]
    context.log("gpu", place[1])

settings = {"workers": 4} if sys.argv[1] == "ray" else {"storage_path": sys.argv[1]}
trainer = rt.Trainer(epochs=2, loggers=[], callbacks=[helpers.At(1, check_placement)], **settings)
result = trainer.fit(gpus.learner(), gpus.loader(98), gpus.loader(37))
gpus.assert_close(result.model, gpus.plain_loop(gpus.loader(98), 2))
assert result.history[0]["train/gpu"] == 0.5
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    skip_unless_possible()
    folder = tmp_path_factory.mktemp("machines")
    laptop = Machine("laptop", 1, folder)
    hosts = Machine("head", 2, folder, laptop), Machine("second", 3, folder, laptop)
    shim = Path(os.environ["FAKECUDA_SHIM"]).relative_to(CHECKOUT)
    with contextlib.ExitStack() as stack:
        for machine in (laptop, *hosts):
            stack.callback(machine.power_off)
            machine.boot()
        for host in hosts:
            for part in ("raytrainer", "tests"):
                shutil.copytree(CHECKOUT / part, host.disk / "checkout" / part)
            (host.home / "train.py").write_text(SCRIPT)
            (host.home / ".bashrc").write_text(
                "unset CUDA_VISIBLE_DEVICES\n"
                f"export FAKECUDA=2 FAKECUDA_SHIM=/srv/checkout/{shim}\n"
                "export LD_LIBRARY_PATH=/srv/site-packages/torch/lib\n"
                "PYTHONPATH+=:/srv/checkout:/srv/checkout/tests/support:/srv/checkout/tests/fakecuda\n"
            )
        yield hosts


def test_under_torchrun(hosts):
    torchrun = "python3 -m torch.distributed.run --nnodes=2 --nproc-per-node=2"
    torchrun += f" --master-addr={hosts[0].address}"
    with tempfile.TemporaryDirectory(dir="/var/tmp") as shared:  # Each has a /tmp of its own.
        first, second = (
            host.start(f"{torchrun} --node-rank={rank} train.py {shared}")
            for rank, host in enumerate(hosts)
        )
        second.succeed()
        assert "on 4 workers (cuda, NCCL)" in first.succeed()


def test_on_ray(hosts):
    head, second = hosts
    for host in hosts:
        host.run("mkdir -p .ray && echo 0123456789abcdef > .ray/auth_token")
    start = "ray start --num-cpus=2 --object-store-memory=100000000 --node-ip-address"
    head.run(f"{start}={head.address} --head --include-dashboard=false")
    second.run(f"{start}={second.address} --address={head.address}:6379")
    assert "on 4 workers (cuda, NCCL)" in head.run("python3 train.py ray")
