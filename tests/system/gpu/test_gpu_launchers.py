"""Trains on GPUs under torchrun or a bare process group, against a plain loop. Needs no Ray."""

import os

import helpers
import pytest
import servers

pytestmark = pytest.mark.usefixtures("forked_scripts")

SCRIPT = """
    import os, sys, gpus, torch, torch.distributed as dist, raytrainer as rt
    from torch import nn

    device = torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count())
    if "selects" in sys.argv:
        torch.cuda.set_device(device)
    if "starts" in sys.argv:
        dist.init_process_group()

    def with_norm(norm):
        return lambda: nn.Sequential(gpus.network(), norm(4))

    def step(model, batch):
        assert batch[0].device == device
        return gpus.step(model, batch)

    data = gpus.loader()
    norms = {"ddp": nn.SyncBatchNorm, "fsdp": nn.SyncBatchNorm, "zero1": nn.Identity}
    for strategy, norm in norms.items():
        trainer = rt.Trainer(name=strategy, epochs=2, strategy=strategy, loggers=[])
        result = trainer.fit(gpus.learner(model=with_norm(norm), step=step), data, gpus.loader(37))
        plain = with_norm(nn.BatchNorm1d if norm is nn.SyncBatchNorm else norm)
        gpus.assert_close(result.model, gpus.plain_loop(data, 2, model=plain))
    predicting = gpus.learner(model=plain, predict_step=lambda model, batch: model(batch[0]))
    predictions = trainer.predict(predicting, data)
    torch.testing.assert_close(predictions, result.model(data.dataset.tensors[0]))
"""


def assert_trained_over_nccl(output):
    for name in ("ddp", "fsdp", "zero1"):
        assert f"Run {name}: Sequential on 2 workers (cuda, NCCL)" in output


def test_under_torchrun_each_worker_takes_the_gpu_of_its_local_rank(tmp_path):
    assert_trained_over_nccl(servers.torchrun(SCRIPT, cwd=tmp_path))


def test_without_local_rank_each_worker_keeps_the_gpu_that_the_script_selected(tmp_path):
    port = str(servers.free_ports(1)[0])
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    ranks = [
        helpers.python(SCRIPT, "selects", "starts", cwd=tmp_path, env=environment | {"RANK": rank})
        for rank in "01"
    ]
    outputs = [process.communicate()[0] for process in ranks]
    assert [process.returncode for process in ranks] == [0, 0], outputs
    assert_trained_over_nccl(outputs[0])
