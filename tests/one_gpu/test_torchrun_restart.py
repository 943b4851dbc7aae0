"""Kills a rank under torchrun, with two ranks over NCCL on one GPU. The oracle is a plain loop."""

import subprocess
import sys
import textwrap

import gpus
import servers
import torch

pytestmark = gpus.needs_gpu

SCRIPT = """
    import os, signal
    os.environ["NCCL_HOSTID"] = "rank-" + os.environ["RANK"]
    import gpus, helpers, torch, raytrainer as rt

    def die_once_saved(context):
        if helpers.once("killed"):
            helpers.wait_until(lambda: rt.open_run("runs/r").checkpoints)
            os.kill(os.getpid(), signal.SIGKILL)

    events = helpers.Events()
    trainer = rt.Trainer(
        name="r",
        storage_path="runs",
        device="cuda",
        checkpoints=rt.Checkpoints(every=rt.Every(steps=3)),
        callbacks=[helpers.At(5, die_once_saved, rank=1)],
        loggers=[],
        progress=events,
    )
    result = trainer.fit(gpus.learner(), gpus.loader())
    for start in events.of(rt.RunStarted):
        torch.save((result.model.state_dict(), start.step, start.device), "result.pt")
"""


def test_restarted_ranks_resume_from_the_checkpoint(tmp_path, record_property):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={servers.free_ports(1)[0]}"]
    subprocess.run([*command, "--max-restarts=1", "script.py"], cwd=tmp_path, check=True)
    weights, first_step, device = torch.load(tmp_path / "result.pt")
    record_property("transport", device.removeprefix("cuda, "))
    assert (device, first_step >= 3) == ("cuda, NCCL", True)
    torch.testing.assert_close(weights, gpus.plain_loop(gpus.loader()).state_dict())
