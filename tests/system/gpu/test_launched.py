"""`fit` on GPUs in a group that a launcher has started. These need no Ray."""

import os

import helpers
import pytest
import servers

SCRIPT = """
    import os, sys, gpus, torch, torch.distributed as dist, raytrainer as rt
    from torch import nn

    own = torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count())
    if "selects" in sys.argv:
        torch.cuda.set_device(own)
    if "starts" in sys.argv:
        dist.init_process_group()

    def normed(kind):
        return lambda: nn.Sequential(gpus.network(), kind(4))

    def step(model, batch):
        assert batch[0].device == own
        return gpus.step(model, batch)

    data = gpus.loader()
    kinds = {"ddp": nn.SyncBatchNorm, "fsdp": nn.SyncBatchNorm, "zero1": nn.Identity}
    for strategy, kind in kinds.items():
        trainer = rt.Trainer(name=strategy, epochs=2, strategy=strategy, loggers=[])
        result = trainer.fit(gpus.learner(model=normed(kind), step=step), data, gpus.loader(37))
        plain = normed(nn.BatchNorm1d if kind is nn.SyncBatchNorm else kind)
        gpus.assert_close(result.model, gpus.plain_loop(data, 2, model=plain))
    guessing = gpus.learner(model=plain, predict_step=lambda model, batch: model(batch[0]))
    found = trainer.predict(guessing, data)
    torch.testing.assert_close(found, result.model(data.dataset.tensors[0]))
"""


def assert_trained_over_nccl(output):
    for name in ("ddp", "fsdp", "zero1"):
        assert f"Run {name}: Sequential on 2 workers (cuda, NCCL)" in output


@pytest.mark.parametrize("words", [[], ["starts"]], ids=["our group", "the script's group"])
def test_under_torchrun(tmp_path, words):
    assert_trained_over_nccl(servers.torchrun(SCRIPT, *words, cwd=tmp_path))


@pytest.mark.slow
def test_without_local_rank_each_worker_keeps_the_gpu_that_the_script_has_selected(tmp_path):
    port = str(servers.free_ports(1)[0])
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    ranks = [
        helpers.python(SCRIPT, "selects", "starts", cwd=tmp_path, env=shared | {"RANK": rank})
        for rank in "01"
    ]
    outputs = [process.communicate()[0] for process in ranks]
    assert [process.returncode for process in ranks] == [0, 0], outputs
    assert_trained_over_nccl(outputs[0])
